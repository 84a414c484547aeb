"""The process that loads the tokenizer, and forks a grammar process for each socket that its worker sends it.

The worker cannot fork them itself, since it has torch, UCX and threads.
"""

import gc
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from llguidance import LLTokenizer
from setproctitle import setproctitle

from transom import TransomError
from transom.services.generation.grammars.host import GrammarHost, compile_grammar
from transom.services.generation.grammars.tokenizer import index_vocabulary
from transom.services.server.processes import end_with_parent


def main(worker_pid: str, control_fd: str, folder: str, *end_tokens: str) -> None:
    _begin("grammar-fork-server", int(worker_pid))
    sys.modules["torch"] = None  # type: ignore[assignment]  # or transformers would import it
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps the children
    tokenizer = _load(Path(folder), list(map(int, end_tokens)))
    gc.freeze()

    own_pid = os.getpid()
    control = socket.socket(fileno=int(control_fd))
    while True:
        _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not descriptors:
            return
        # If no process can be made, the worker sees the socket close, and the other grammars go on.
        with socket.socket(fileno=descriptors[0]) as connection, suppress(OSError):
            if os.fork() == 0:
                control.close()
                _run_child(connection, tokenizer, own_pid)


def _load(folder: Path, end_tokens: list[int]) -> LLTokenizer | str:
    """Return the tokenizer, or why there is none."""
    try:
        tokenizer = index_vocabulary(folder, end_tokens)
    except (OSError, ValueError, ImportError, TransomError) as error:
        return f"this worker cannot use the model's tokenizer for grammars: {error}"
    compile_grammar(tokenizer, "start: %json {}")  # llguidance sets some things up on first use, which forks inherit
    return tokenizer


def _run_child(connection: socket.socket, tokenizer: LLTokenizer | str, parent_pid: int) -> NoReturn:
    try:
        _begin("grammar", parent_pid)
        # A crash is the request's fault, and its message could quote the schema.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        GrammarHost(connection).run(tokenizer)
    finally:
        os._exit(1)


def _begin(name: str, parent_pid: int) -> None:
    end_with_parent(parent_pid)
    setproctitle(f"transom {name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
