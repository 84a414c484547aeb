"""On a generation worker's PYTHONPATH, this replaces the forward pass by a device that works beside the host.

Like a GPU, the device takes passes from a queue, and launching one does not wait for it. All the rest is the worker's
own code, including the sampler, whose work on a tiny vocabulary stands for the cost of launching it.
"""

import os
import sys
import time
from contextlib import contextmanager

import numpy as np


class Device:
    def __init__(self, step_seconds):
        self.step_seconds = step_seconds
        self.busy_seconds = 0.0
        self.free_at = 0.0

    def forward(self, decoder, batch):
        self.free_at = max(self.free_at, time.monotonic()) + self.step_seconds
        self.busy_seconds += self.step_seconds
        return np.zeros((len(batch.output_rows), decoder.head.spec.hidden_size), np.float32)


class Timer:
    def __init__(self, device):
        self._device = device
        self._seconds = 0.0
        self._ends_at = 0.0

    @contextmanager
    def timing(self):
        busy_before = self._device.busy_seconds
        yield
        self._seconds += self._device.busy_seconds - busy_before
        self._ends_at = self._device.free_at

    def wait(self):
        time.sleep(max(0.0, self._ends_at - time.monotonic()))
        return self._seconds


if sys.orig_argv[1:4] == ["-m", "transom", "generation"]:
    from transom.services.engine.execution import model_runner
    from transom.services.models.decoder import Decoder

    device = Device(float(os.environ["STAND_IN_STEP_SECONDS"]))
    Decoder.forward = lambda decoder, batch, *_: device.forward(decoder, batch)
    model_runner.timer_for = lambda _: Timer(device)
