"""Keeps imports short. They are most of a start: torch and transformers take seconds each."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def without_collections() -> Iterator[None]:
    """Hold the garbage collector off while libraries are imported, and hide what they create from it for good.

    It would go through their objects again and again, and in a forked child it would copy every page that has one.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_transformers_without_torch() -> None:
    """Have transformers believe that there is no torch, which it looks for only once.

    We use it for configs and tokenizers alone. A router then never imports torch, and a worker only the part it needs.
    """
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        with without_collections():
            import_module("transformers.configuration_utils")
    finally:
        del sys.modules["torch"]
