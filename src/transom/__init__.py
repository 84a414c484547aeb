"""Transom: disaggregated LLM serving that moves only in-window KV.

The public Python API is what `__all__` lists here, in `transom.kvcache` and in `transom.connector`. Every other
module is internal.
"""

__all__ = ["TransomError", "__version__"]

__version__ = "0.1.0"


class TransomError(Exception):
    """A fault whose message names the cause, so that it can be shown without a traceback."""
