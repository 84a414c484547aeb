"""A group of ranks and its collectives, on torch.distributed."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor, distributed

# torch 2.13 has deprecated the second name, which is the one that older releases have.
_all_gather_in_place = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor


@dataclass(frozen=True)
class Ranks:
    """One rank's place in a group, which mesh.py makes. A single rank needs no process group, and talks to nobody."""

    index: int = 0
    count: int = 1
    members: tuple[int, ...] = (0,)
    """The number that each has in the whole worker."""
    group: distributed.ProcessGroup | None = None

    def share(self, size: int, unit: int = 1) -> slice:
        """This rank's part of `size` things that each have `unit` elements. With too few, ranks have the same one."""
        first = size * self.index // self.count
        end = max(first + 1, size * (self.index + 1) // self.count)
        return slice(first * unit, end * unit)

    def all_reduce(self, x: Tensor) -> None:
        """Replace x by the sum of every rank's."""
        if x.is_cuda:
            distributed.all_reduce(x, group=self.group)
        else:
            # gloo's own sum takes an order that depends on the element's place, and so on the batch.
            x.copy_(reduce(torch.add, self.all_gather(x)))

    def all_gather(self, x: Tensor) -> Tensor:
        """Return every rank's x, along a new first axis."""
        if self.count == 1:
            return x[None]
        everyone = x.new_empty(self.count, *x.shape)
        _all_gather_in_place(everyone.view(-1), x.contiguous().view(-1), group=self.group)
        return everyone

    def gather(self, x: Tensor) -> list[Tensor]:
        """On the first rank, return every rank's x. The others call `start_giving`."""
        everyone = [torch.empty_like(x) for _ in self.members]
        distributed.gather(x, everyone, dst=self.members[0], group=self.group)
        return everyone

    def start_giving(self, x: Tensor) -> distributed.Work:
        """Take part in the first rank's `gather` without waiting. Until it ends, x is held and must not change."""
        giving: distributed.Work = distributed.gather(x, dst=self.members[0], group=self.group, async_op=True)
        return giving

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each rank in turn as many rows of x as `sent` says. Return those that come, in their senders' order."""
        rows = x.new_empty(sum(received), *x.shape[1:])
        distributed.all_to_all_single(rows, x.contiguous(), received, sent, group=self.group)
        return rows

    def start_sending(self, x: Tensor, index: int) -> distributed.Work:
        """Send x to one rank without waiting. Keep the result, and leave x as it is, until the send has ended."""
        send = distributed.isend(x, self.members[index], self.group)
        assert send is not None
        return send

    def receive(self, x: Tensor, index: int) -> None:
        """Overwrite x with what one rank sends. On a GPU only the stream waits for that."""
        distributed.recv(x, self.members[index], self.group)

    def broadcast(self, x: Tensor) -> None:
        """Replace x by the first rank's."""
        if self.count > 1:
            distributed.broadcast(x, src=self.members[0], group=self.group)

    def min_over_ranks(self, number: int, device: torch.device) -> int:
        """Return the smallest of the numbers that the ranks give."""
        if self.count == 1:
            return number
        numbers = self.all_gather(torch.tensor([number], device=device))
        return int(numbers.min())
