"""What the parts share: the sizes to run at, and how time is measured."""

import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import torch

_SKIPPED = "skipped: "


@dataclass(frozen=True)
class Setting:
    """Gemma-3-1B's shape. The small one keeps every part running where there is no GPU."""

    folder: Path
    is_small: bool

    def pick(self, full, small):
        return small if self.is_small else full

    @property
    def device(self):
        return torch.device(self.pick("cuda:0", "cpu"))

    @property
    def dtype(self):
        return self.pick(torch.bfloat16, torch.float16)

    @property
    def head_size(self):
        return self.pick(256, 32)

    @property
    def window(self):
        return self.pick(512, 16)

    def wait(self):
        if not self.is_small:
            torch.cuda.synchronize()

    def seconds(self, run, repeats=5):
        """By the wall clock, for work that includes the host's share."""
        times = []
        for _ in range(self.pick(repeats + 1, 1)):
            self.wait()
            start = time.perf_counter()
            run()
            self.wait()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:] or times)

    def kernel_seconds(self, run):
        """By the device's clock, with its cache flushed before each run."""
        from triton.testing import do_bench

        return self.seconds(run) if self.is_small else do_bench(run, return_mode="median") / 1000

    def graph_seconds(self, runs):
        """For all of `runs`, replayed from a CUDA graph as a step's kernels are. The cache is not flushed."""
        from triton.testing import do_bench_cudagraph

        def run_all():
            for run in runs:
                run()

        return self.seconds(run_all) if self.is_small else do_bench_cudagraph(run_all, return_mode="median") / 1000

    def copy_seconds(self, size):
        source, target = torch.ones(2, size, dtype=torch.uint8, device=self.device)
        return self.kernel_seconds(lambda: target.copy_(source))

    def bandwidth(self):
        """Bytes a second, counting both the reads and the writes of a copy."""
        size = self.pick(1 << 30, 1 << 20)
        return 2 * size / self.copy_seconds(size)


def row(measure, ours, theirs, unit, goal=""):
    return [measure, f"{ours:.5g} {unit}", f"{theirs:.5g} {unit}", f"{ours / theirs:.3g}", goal]


def remark(text, figure=""):
    """A row that compares with nothing."""
    return [text, figure, "", "", ""]


def skipped(check, reason):
    """A row for a check that could not run."""
    return remark(check, _SKIPPED + reason)


def is_skipped(row):
    return row[1].startswith(_SKIPPED)
