"""Tells when the device has done a step's work, and for how long it was busy with it."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import torch


class DeviceTimer(Protocol):
    def timing(self) -> AbstractContextManager[None]:
        """Count the work that is launched inside this context."""

    def wait(self) -> float:
        """Wait for all the counted work, on any thread, and return the seconds that it took."""


def timer_for(device: torch.device) -> DeviceTimer:
    return _CudaTimer(device) if device.type == "cuda" else _HostTimer()


class _HostTimer:
    """On a CPU, work is done by the time that it has been launched."""

    def __init__(self) -> None:
        self._seconds = 0.0

    @contextmanager
    def timing(self) -> Iterator[None]:
        started_at = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - started_at

    def wait(self) -> float:
        return self._seconds


class _CudaTimer:
    """It waits for events on the compute stream alone, so neither for the next step nor for the link's copies."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)
        self._spans: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = self._record_event()
        yield
        self._spans.append((start, self._record_event()))

    def wait(self) -> float:
        # A thread that has not chosen a GPU would make CUDA start a context on the first one.
        with torch.cuda.device(self._stream.device):
            _, last_event = self._spans[-1]
            last_event.synchronize()
            milliseconds: float = sum(start.elapsed_time(end) for start, end in self._spans)
        return milliseconds / 1000

    def _record_event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(self._stream)
        return event
