"""The replies that have just ended. A chat's next turn can arrive before the cache events that would tell of them.

It keeps no keys, since finding those would mean hashing all of every prompt. A wrong guess costs only a refused read.
"""

from collections import deque
from typing import NamedTuple
from zlib import crc32

from transom.proto.generate import GenerateRequest
from transom.proto.tokens import BYTES_PER_TOKEN, Tokens
from transom.services.kvcache.keys import shared_tokens
from transom.services.router.fleet.members import Member

MOST_REPLIES = 128
# A poll may have been under way as the reply ended. The events of the next have arrived once a third is answered.
POLLS_TO_CATCH_UP = 3
# A next turn may rewrite this many of a reply's last tokens. Snapshots of a state reach at least so far back.
REWRITTEN_TOKENS = 16
_PROBE_BYTES = 8 * BYTES_PER_TOKEN


class _Reply(NamedTuple):
    member: Member
    answers: int
    """How many polls the worker had answered."""
    prompt_length: int
    head_bytes: int
    """The length of the tokens that a next turn must have in common with it."""
    probe: bytes
    """The last few of those, which rule out most other prompts at once."""
    checksum: int
    tail: bytes


class RecentReplies:
    def __init__(self, can_rewind: bool) -> None:
        """`can_rewind` says whether all of the model's caches can."""
        self._can_rewind = can_rewind
        self._replies: deque[_Reply] = deque(maxlen=MOST_REPLIES)

    def add(self, member: Member, request: GenerateRequest, reply: Tokens) -> None:
        tokens = request.prompt + reply.tobytes()
        head_bytes = len(tokens) - REWRITTEN_TOKENS * BYTES_PER_TOKEN
        if head_bytes < _PROBE_BYTES:
            return
        head, tail = tokens[:head_bytes], tokens[head_bytes:]
        checksum = _checksum(request, head)
        self._replies.append(
            _Reply(member, member.answers, request.prompt_length, head_bytes, head[-_PROBE_BYTES:], checksum, tail)
        )

    def continued_by(self, request: GenerateRequest) -> dict[Member, int]:
        """The workers whose latest reply the request goes on from, each with the tokens that it has cached of that."""
        replies = self._replies
        while replies and not _is_news(replies[0]):
            replies.popleft()
        prompt = request.prompt
        held: dict[Member, int] = {}
        for reply in reversed(replies):
            if not prompt.endswith(reply.probe, 0, reply.head_bytes) or reply.member in held or not _is_news(reply):
                continue
            if _checksum(request, prompt[: reply.head_bytes]) == reply.checksum:
                held[reply.member] = self._resume_point(reply, prompt)
        return held

    def _resume_point(self, reply: _Reply, prompt: bytes) -> int:
        """The longest one that the reply is sure to have left for a prompt."""
        assert reply.member.info is not None
        head_tokens = reply.head_bytes // BYTES_PER_TOKEN
        common_tokens = head_tokens + shared_tokens(reply.tail, prompt[reply.head_bytes :])
        # A reply's last token is never run, a prompt's last must be, and a key may cover the token after its own.
        tokens = common_tokens - 1
        if self._can_rewind:
            return tokens
        block_size = reply.member.info.tokens_per_block
        last_boundary = (tokens - 1) // block_size * block_size
        if last_boundary >= reply.prompt_length:
            return last_boundary
        return reply.prompt_length - 1 if tokens >= reply.prompt_length - 1 else 0


def _is_news(reply: _Reply) -> bool:
    return reply.member.info is not None and reply.member.answers < reply.answers + POLLS_TO_CATCH_UP


def _checksum(request: GenerateRequest, head: bytes) -> int:
    head_tokens = len(head) // BYTES_PER_TOKEN
    digests = [tile.digest for tile in request.tiles if tile.start < head_tokens + REWRITTEN_TOKENS]
    return crc32(head, crc32(b"".join([request.salt, request.adapter, *digests])))
