"""A real `valkey-server` on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from support.servers import Process, free_port
from support.waiting import PATIENCE_SECONDS

ROOT = Path(__file__).resolve().parents[2]


def find_server():
    """The one on PATH, or else the one in .tools, which is installed if need be. No test skips for the lack of it."""
    path = os.pathsep.join([os.environ["PATH"], str(ROOT / ".tools/valkey/bin")])
    if not shutil.which("valkey-server", path=path):
        subprocess.run([ROOT / ".ci/valkey"], check=True)
    return shutil.which("valkey-server", path=path)


class Valkey:
    """`url` is for `--kv-store`, and `client` is redis-py's. The server keeps nothing when it is killed."""

    def __init__(self, folder, options, password):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=password, socket_timeout=PATIENCE_SECONDS, retry=Retry(NoBackoff(), 1)
        )
        self._arguments = ["--bind", "127.0.0.1", "--port", self.port, "--save", "", "--dir", folder, *options]
        if password:
            self._arguments += ["--requirepass", password]
        self._process = None

    def start(self):
        self._process = Process(*self._arguments, command=[find_server()])
        self._process.wait_for("Ready to accept connections")

    def kill(self):
        if self._process is not None:
            with self._process:
                self._process = None

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)


@contextmanager
def valkey_server(*options, password=None):
    """`options` are the server's, such as "--maxmemory", "4mb"."""
    with tempfile.TemporaryDirectory() as folder:
        server = Valkey(folder, options, password)
        try:
            server.start()
            yield server
        finally:
            server.client.close()
            server.kill()
