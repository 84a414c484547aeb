"""How kernels are compiled, and where they are cached."""

import hashlib
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


@cache
def _cache_folder() -> str:
    """Named after all kernel sources. Numba would only notice a change to a kernel's own file."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    root = os.environ.get("NUMBA_CACHE_DIR") or Path(home, "transom", "kernels")
    return str(Path(root, hashlib.sha256(sources).hexdigest()[:16]))


def _compile(function: Function, **options: Any) -> Function:
    # No fastmath: the order of each sum is part of the result.
    compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
    previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _cache_folder()
    try:
        compiled.enable_caching()
    except RuntimeError:
        pass  # No folder is writable, so each start compiles.
    finally:
        numba.config.CACHE_DIR = previous
    return cast(Function, compiled)


def kernel(function: Function) -> Function:
    """Kernels allocate nothing, so they can skip the reference counting of each array view."""
    return _compile(function, _nrt=False, no_cfunc_wrapper=True)


def helper(function: Function) -> Function:
    """A part of kernels that Python never calls."""
    options = {"_nrt": False, "no_cfunc_wrapper": True, "no_cpython_wrapper": True, "forceinline": True}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def threaded(function: Function) -> Function:
    return _compile(function, parallel=True)


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], numba.extending.intrinsic(definition))
