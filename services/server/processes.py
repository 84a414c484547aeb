"""Child processes. They are forked, so they start with all that their parent has imported, and they end with it."""

import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess

from setproctitle import setproctitle

from transom import TransomError

# The prctl option that has the kernel signal a process when its parent dies.
_PR_SET_PDEATHSIG = 1


def fork(name: str, run: Callable[[], None]) -> BaseProcess:
    """Call `run` in a new process, which `ps` shows as `transom NAME`.

    The child has a copy of each open socket, and must close those that are not its own. It has none of the parent's
    other threads, so the parent must not have used a GPU, UCX or a pool of compute threads.
    """
    process = multiprocessing.get_context("fork").Process(target=_run_child, args=(name, run, os.getpid()), name=name)
    process.start()
    return process


def describe_exit(process: BaseProcess) -> str | None:
    """Say how a process ended, or return None while it runs."""
    status = process.exitcode
    if status is None:
        return None
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    return f"the {process.name} process ({process.pid}) {how}"


def _run_child(name: str, run: Callable[[], None], parent_pid: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        return  # The parent died before the kernel was asked to tell us.
    for number in signal.valid_signals():
        is_parents_handler = callable(signal.getsignal(number))
        if is_parents_handler:
            signal.signal(number, signal.SIG_DFL)
    # This also keeps any secret in the parent's command line out of the child's.
    setproctitle(f"transom {name}")
    try:
        run()
    except TransomError as error:
        sys.exit(f"Error: {error}")
