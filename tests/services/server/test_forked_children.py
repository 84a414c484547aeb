"""A forked child, and the signals that reach it as it starts."""

import signal
import subprocess
import sys

SIGNALLED_DURING_THE_FORK = """
import os, signal, sys
from transom.services.server.processes import fork

signal.signal(signal.SIGINT, lambda *_: sys.exit(0))
os.register_at_fork(after_in_child=lambda: signal.raise_signal(signal.SIGINT))
child = fork("child", lambda: None)
child.join()
print(child.exitcode, signal.pthread_sigmask(signal.SIG_BLOCK, []))
"""


def test_a_signal_during_the_fork_ends_the_child_and_runs_none_of_its_parents_handlers():
    result = subprocess.run([sys.executable, "-c", SIGNALLED_DURING_THE_FORK], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (f"{-signal.SIGINT} set()\n", "")
