"""Runs `transom` in a fork of a process that has imported the libraries, which are most of a tiny worker's start."""

import ctypes
import multiprocessing
import os
import sys

LIBRARIES = [
    "transom.services.cli.main",
    "transom.services.engine.ranks.launch",
    "transom.services.kernels.cpu.backend",
    "transom.services.router.server",
    "transom.services.worker.loading",
]


def fork(arguments, log_path, host=None, prepare=None):
    """Start `transom ARGUMENTS`, with its output appended to a file, and return its multiprocessing.Process.

    `host` names a network namespace of `ip netns` for it to run in. It calls `prepare` before it starts.
    """
    # `transom` sets this before it imports torch, and here the fork server imports torch first.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(LIBRARIES)
    process = processes.Process(target=_run, args=(arguments, log_path, host, prepare), daemon=True)
    process.start()
    return process


def _run(arguments, log_path, host, prepare):
    from transom.services.cli.main import main

    if host:
        assert ctypes.CDLL(None).setns(os.open(f"/run/netns/{host}", os.O_RDONLY), 0) == 0
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)  # stdout
    os.dup2(log, 2)  # stderr
    if prepare:
        prepare()
    sys.argv[1:] = arguments
    main()
