"""Starts UCX, posts sends and receives, and calls back when they end.

Receives are posted only for messages that have already announced themselves. That lets each length
be checked before it touches memory, and leaves no unmatched receive that would need cancelling.
UCXX's public progress modes spin a core, so this package uses its private module.
"""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from transom import TransomError
from transom.transceiver.ucx.busy_sockets import shut_down_busy_sockets
from transom.transceiver.ucx.ucp import Arrival, Ucp

OnEnd = Callable[[str | None], None]
"""Called once when a send or receive has let go of its buffer, with the error if it failed."""

_ENVIRONMENT_DEFAULTS = {
    "UCX_TCP_TX_SEG_SIZE": "1M",
    "UCX_TCP_RX_SEG_SIZE": "1M",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    # Selects direct copies between processes of one host. Safe only because pages wait for a Commit.
    "UCX_CMA_MEMORY_INVALIDATE": "y",
}
# Between GPUs, UCX may have the sender write. Nothing stops such a write once it is allowed, so a sender that thaws
# could overwrite a staging buffer that another transfer has by then. The first of these lets the receiver read even
# without NVLink, and the second has it do so wherever it can.
_GPU_ENVIRONMENT_DEFAULTS = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on", "UCX_RNDV_SCHEME": "get_zcopy"}


@dataclass
class _Operation:
    """A posted request, and what to do when it ends. It keeps UCX's buffer alive until then."""

    request: int
    buffer: Any
    on_end: OnEnd


def ignore_end(error: str | None) -> None:
    """The `OnEnd` of an operation that nobody waits for."""


def transports_of(context: Any) -> list[str]:
    """The names of the transports for which a UCX context has found a device."""
    names = re.findall(r"resource \d+ .* (\w+)/", context.info)
    return list(dict.fromkeys(names))


class Driver:
    """Owns one UCX worker and the operations that are in flight on it."""

    def __init__(self, is_device_memory: bool, loopback_only: bool) -> None:
        # UCX reads its environment when it is first imported.
        defaults = _ENVIRONMENT_DEFAULTS | (_GPU_ENVIRONMENT_DEFAULTS if is_device_memory else {})
        for name, value in defaults.items():
            os.environ.setdefault(name, value)
        if loopback_only:
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        from ucxx._lib import arr, libucxx

        self._ucx = libucxx
        self.errors: tuple[type[Exception], ...] = (libucxx.UCXError, RuntimeError)
        """What UCXX raises when UCX fails."""
        try:
            context = libucxx.UCXContext(feature_flags=(libucxx.Feature.TAG, libucxx.Feature.WAKEUP))
            self._worker = libucxx.UCXWorker(context)
        except self.errors as error:
            raise TransomError(f"UCX could not start ({error}); check UCX_NET_DEVICES and UCX_TLS") from None
        self.is_device_memory = is_device_memory
        # Not the context's `cuda_support`, which tests the bit for host memory and so is true even without a GPU.
        if is_device_memory and "cuda_copy" not in transports_of(context):
            raise TransomError("UCX has no CUDA transport; add cuda_copy and cuda_ipc to UCX_TLS, or unset it")
        self._worker.init_blocking_progress_mode()
        self._ucp = Ucp(self._worker.handle, arr.Array)
        self.address: bytes = self._worker.address.tobytes()
        self.file_descriptor: int = self._worker.epoll_file_descriptor
        """After `arm`, it becomes readable when UCX has work."""
        self._operations: list[_Operation] = []

    def connect(self, ucx_address: bytes) -> Any:
        """Open an endpoint that reports its errors."""
        address = self._ucx.UCXAddress.create_from_buffer(ucx_address)
        return self._worker.create_endpoint_from_worker_address(address, True)

    def disconnect(self, endpoint: Any) -> None:
        """Close an endpoint, which ends all that is in flight on it."""
        if endpoint.alive:
            shut_down_busy_sockets(endpoint.handle, self.file_descriptor)
        endpoint.close_blocking()

    def send(self, endpoint: Any, buffer: Any, tag: int, on_end: OnEnd) -> None:
        self._operations.append(_Operation(self._ucp.send(endpoint.handle, buffer, tag), buffer, on_end))

    def arrivals(self) -> Iterator[Arrival]:
        """Yield what has announced itself. Each must be received or discarded."""
        return iter(self._ucp.next_arrival, None)

    def receive(self, arrival: Arrival, buffer: Any, on_end: OnEnd) -> None:
        self._operations.append(_Operation(self._ucp.receive(arrival, buffer), buffer, on_end))

    def discard(self, arrival: Arrival) -> None:
        # Too small a buffer ends the message on both sides without moving its bytes.
        self.receive(arrival, np.empty(1, np.uint8), ignore_end)

    def progress(self) -> None:
        self._worker.progress()

    def finish_completed(self) -> None:
        """Call the `on_end` of each operation that has ended. Those calls may post new ones."""
        operations = self._operations
        self._operations = []
        for operation in operations:
            if self._ucp.has_ended(operation.request):
                error = self._ucp.error_of(operation.request)
                self._ucp.free(operation.request)
                operation.on_end(error)
            else:
                self._operations.append(operation)

    def close(self) -> None:
        """Give all requests back to UCX, which would otherwise warn of them at its end."""
        for operation in self._operations:
            self._ucp.free(operation.request)

    def arm(self) -> bool:
        """Prepare to sleep on `file_descriptor`. Returns False if UCX has work left, and so forbids it."""
        return bool(self._worker.arm())

    def error_of(self, check: Callable[[], None]) -> str | None:
        """Call `check`, and return the text of the UCX error that it raises, if any."""
        try:
            check()
        except self.errors as error:
            return str(error)
        return None
