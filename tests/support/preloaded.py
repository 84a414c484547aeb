"""Runs `transom` in a fork of a process that has imported the libraries, which are most of a tiny worker's start."""

import multiprocessing
import os
import sys

LIBRARIES = [
    "transom.services.cli.main",
    "transom.services.context.worker",
    "transom.services.generation.worker",
    "transom.services.kernels.cpu.backend",
    "transom.services.router.server",
]


def fork(arguments, log_path):
    """Start `transom ARGUMENTS`, with its output appended to a file, and return its multiprocessing.Process."""
    # `transom` sets this before it imports torch, and here the fork server imports torch first.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(LIBRARIES)
    process = processes.Process(target=_run, args=(arguments, log_path), daemon=True)
    process.start()
    return process


def _run(arguments, log_path):
    from transom.services.cli.main import main

    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)  # stdout
    os.dup2(log, 2)  # stderr
    sys.argv[1:] = arguments
    main()
