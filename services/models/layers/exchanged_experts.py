"""Routed experts that are dealt among the ranks of several replicas. Tokens go to them and back by all-to-all.

All ranks of a replica have all of its tokens, so each deals only with its counterparts in the other replicas. With 8
experts, 2 replicas and 2 ranks in each, a token of replica 0 that is routed to experts 0, 4 and 5 goes like this:

                 first rank                     second rank
    replica 0    experts 0, 1: serves it        experts 2, 3: its term is zero
                      │  ▲
                 once ▼  │ the weighted sum of 4 and 5
    replica 1    experts 4, 5                   experts 6, 7

The token's own rank adds up the replies in the order of the replicas, so the sum is the same whichever replica asks.
That sum is one term of the replica's usual all-reduce.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from transom.services.kernels.backend import Backend
from transom.services.kernels.batch import Array
from transom.services.kernels.moe import NO_PLACE
from transom.services.models.expert_exchange import ExpertExchange
from transom.services.models.ranks import Ranks

# All replicas' longest steps may come to one rank, which takes them in parts to bound its memory.
MOST_TOKENS_AT_ONCE = 8192
_NO_EXPERT = -1


class _Route(NamedTuple):
    """Where a rank's tokens go."""

    tokens: Tensor
    """The token of each row that is sent. The rows are sorted by replica."""
    places: Tensor
    """Int32, (tokens, replicas): the row that each token has for each replica, or NO_PLACE."""
    sent: list[int]
    received: list[int]
    """How many rows go to each replica, and how many come from each."""


class ExchangedExperts(Generic[Array]):
    """Every replica must call it or `serve` once in each forward pass."""

    def __init__(
        self,
        backend: Backend[Array],
        own_experts: Callable[[Array, Array, Array], Array],
        replicas: Ranks,
        exchange: ExpertExchange,
        holders: Tensor,
        no_tokens: Tensor,
        top_k: int,
    ) -> None:
        """`holders` is (experts, replicas), and says which of the rank's counterparts has an expert, if any does.

        `no_tokens` is an input without rows.
        """
        self._backend = backend
        self._own_experts = own_experts
        self._replicas = replicas
        self._exchange = exchange
        self._holders = holders.to(no_tokens.device)
        self._no_tokens = no_tokens
        self._top_k = top_k
        self._number = exchange.add_layer(self.serve)

    def __call__(self, x: Array, expert_ids: Array, weights: Array, shared: Array | None = None) -> Array:
        backend = self._backend
        replies, places = self._visit(backend.tensor(x), backend.tensor(expert_ids), backend.tensor(weights))
        return backend.moe.combine(backend.array(replies), backend.array(places), None, shared)

    def serve(self) -> None:
        """Run this rank's experts for the other replicas, with no tokens of its own."""
        rows = self._exchange.padded_rows or 0
        x = self._no_tokens.new_zeros(rows, self._no_tokens.shape[1])
        expert_ids = x.new_full((rows, self._top_k), _NO_EXPERT, dtype=torch.int32)
        self._visit(x, expert_ids, torch.zeros_like(expert_ids, dtype=torch.float32))

    def _visit(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Send the tokens out, serve those that come, and return the replies with their places."""
        self._exchange.enter_layer(self._number)
        is_padded = self._exchange.padded_rows is not None
        route = self._route_to_all(len(x)) if is_padded else self._route_to_holders(expert_ids)
        fields = (expert_ids.int(), weights, x)
        messages = torch.cat([field.view(torch.uint8) for field in fields], dim=1)
        arrived = self._replicas.all_to_all(messages[route.tokens], route.sent, route.received)

        parts = [self._answer(part) for part in torch.split(arrived, MOST_TOKENS_AT_ONCE)]
        answers = parts[0] if len(parts) == 1 else torch.cat(parts)
        return self._replicas.all_to_all(answers, route.received, route.sent), route.places

    def _route_to_holders(self, expert_ids: Tensor) -> _Route:
        """A token goes only where it has an expert. The host must wait for the counts."""
        is_sent = self._holders[expert_ids].any(dim=1).T
        one_each = [1] * self._replicas.count
        sent = is_sent.sum(dim=1)
        received = self._replicas.all_to_all(sent, one_each, one_each)
        sent_counts, received_counts = torch.stack([sent, received]).tolist()
        tokens = is_sent.nonzero_static(size=sum(sent_counts))[:, 1]  # `nonzero` would wait a second time.
        rows = is_sent.flatten().cumsum(0, dtype=torch.int32).view(is_sent.shape) - 1
        places = rows.where(is_sent, NO_PLACE).T.contiguous()
        return _Route(tokens, places, sent_counts, received_counts)

    def _route_to_all(self, tokens: int) -> _Route:
        """Fixed shapes need room for every token at every replica. One that has none of its experts replies zeros."""
        counts = [tokens] * self._replicas.count
        rows = torch.arange(sum(counts), dtype=torch.int32, device=self._no_tokens.device)
        return _Route(rows % tokens, rows.view(-1, tokens).T.contiguous(), counts, counts)

    def _answer(self, messages: Tensor) -> Tensor:
        if not len(messages):
            return self._no_tokens
        dtypes = (torch.int32, torch.float32, self._no_tokens.dtype)
        lengths = (self._top_k, self._top_k, self._no_tokens.shape[1])
        field_bytes = [length * dtype.itemsize for length, dtype in zip(lengths, dtypes, strict=True)]
        fields = messages.split_with_sizes(field_bytes, dim=1)
        expert_ids, weights, x = (
            self._backend.array(field.clone(memory_format=torch.contiguous_format).view(dtype))
            for field, dtype in zip(fields, dtypes, strict=True)
        )
        return self._backend.tensor(self._own_experts(x, expert_ids, weights))
