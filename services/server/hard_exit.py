"""Ends the process of a worker or a rank without Python's own shutdown."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from transom import TransomError


@contextmanager
def hard_exit_afterwards() -> Iterator[None]:
    """End the process when the block ends: with status 0, or with status 1 after printing the block's error.

    A normal exit could hang: Python would wait for a step that is stuck, and NCCL for ranks that are gone.
    """
    status = 1
    try:
        yield
        status = 0
    except TransomError as error:
        print(f"Error: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)
