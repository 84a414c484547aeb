"""The collectives of tensor parallelism, on torch.distributed."""

import os
from dataclasses import dataclass
from datetime import timedelta
from functools import reduce
from pathlib import Path

import torch
from torch import Tensor, distributed

# A dead rank is noticed by its pipe and a hung one by --step-timeout. This only has to outlast the slowest load.
_COLLECTIVE_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class Ranks:
    """One rank's place among the ranks of its worker. A single rank needs no process group, and talks to nobody."""

    index: int = 0
    count: int = 1
    rendezvous_file: Path | None = None
    """Where the ranks find each other."""

    def join(self, device: torch.device) -> None:
        """Set up the process group, and wait for the other ranks."""
        if self.rendezvous_file is None:
            return
        # All ranks are on one machine, so nothing needs to listen on the network.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        on_gpu = device.type == "cuda"
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            self.rendezvous_file.as_uri(),
            _COLLECTIVE_TIMEOUT,
            world_size=self.count,
            rank=self.index,
            device_id=device if on_gpu else None,
        )

    def share(self, size: int, unit: int = 1) -> slice:
        """This rank's part of `size` things that each have `unit` elements. With too few, ranks have the same one."""
        first = size * self.index // self.count
        end = max(first + 1, size * (self.index + 1) // self.count)
        return slice(first * unit, end * unit)

    def all_reduce(self, x: Tensor) -> None:
        """Replace x by the sum of every rank's."""
        if x.is_cuda:
            distributed.all_reduce(x)
        else:
            # gloo's own sum takes an order that depends on the element's place, and so on the batch.
            x.copy_(reduce(torch.add, self.all_gather(x)))

    def all_gather(self, x: Tensor) -> Tensor:
        """Return every rank's x, along a new first axis."""
        if self.count == 1:
            return x[None]
        everyone = x.new_empty(self.count, *x.shape)
        distributed.all_gather(list(everyone), x.contiguous())
        return everyone

    def broadcast(self, x: Tensor) -> None:
        """Replace x by the first rank's."""
        if self.count > 1:
            distributed.broadcast(x, src=0)

    def min_over_ranks(self, number: int, device: torch.device) -> int:
        """Return the smallest of the numbers that the ranks give."""
        if self.count == 1:
            return number
        numbers = self.all_gather(torch.tensor([number], device=device))
        return int(numbers.min())
