"""Child processes. The kernel kills each when its parent ends, even one that is frozen or stuck.

To the kernel the parent is the thread that started the child, so call these functions on the main thread.
"""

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
_prctl = ctypes.CDLL(None).prctl


def fork(name: str, run: Callable[[], None]) -> BaseProcess:
    """Call `run` in a new process, which `ps` shows as `transom NAME`. It starts with all that its parent has imported.

    The child has a copy of each open socket, and must close those that are not its own. It has none of the parent's
    other threads, so the parent must not have used a GPU, UCX or a pool of compute threads.
    """
    # Until the child has dropped its parent's handlers, a signal would run one of those in the middle of the fork.
    handled = [number for number in signal.valid_signals() if callable(signal.getsignal(number))]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, handled)
    arguments = (name, run, os.getpid(), handled, mask)
    process = multiprocessing.get_context("fork").Process(target=_run_child, args=arguments, name=name)
    # multiprocessing allows a daemon no children, lest they outlive it, which these cannot.
    multiprocessing.current_process().daemon = False
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process


def describe_exit(process: BaseProcess) -> str | None:
    """Say how a process ended, or return None while it runs."""
    status = process.exitcode
    if status is None:
        return None
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    return f"the {process.name} process ({process.pid}) {how}"


def end_with_parent(parent_pid: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(0)  # The parent died before the kernel was asked to tell us.


def _run_child(name: str, run: Callable[[], None], parent_pid: int, handled: list[int], mask: set[int]) -> None:
    end_with_parent(parent_pid)
    for number in handled:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    # This also keeps any secret in the parent's command line out of the child's.
    setproctitle(f"transom {name}")
    try:
        run()
    except TransomError as error:
        sys.exit(f"Error: {error}")
