"""The one place that decides whether a prompt is prefilled locally, or remotely by a context worker.

A remote prefill costs a round trip and a transfer. A local one holds up the streams that the generation worker is
decoding. So the choice depends on how many of the prompt's tokens are not cached on the generation worker:

1. The router sets a threshold in the request, from `--max-local-prefill-length` or from `auto_threshold`.
2. The generation worker calls `should_prefill_remotely` when it admits the request, and so knows what it has cached.

The router also calls it, with its own estimate of the cache, but only to forecast which worker will get the load.

With a recurrent state it also matters who has the nearer snapshot. A context worker has none of a reply, and would
compute all of it again. A generation worker that received a prompt has none from before that prompt's end. So with an
automatic threshold the router also sends `max_local_turn`, and the generation worker favours the one that is ahead.
"""

from transom.proto.generate import GenerateRequest
from transom.proto.workers import WorkerStatus

# An idle generation worker hands a prefill over only if that adds less than this share to its time.
TOLERATED_OVERHEAD = 0.25
# The least that a generation worker prefills by itself from a state that only it has: when idle, and beside streams.
IDLE_TURN_TOKENS = 1024
BUSY_TURN_BLOCKS = 2


def can_prefill_remotely(request: GenerateRequest) -> bool:
    """Whether a context worker could be of any use. It makes no logits, and it leaves out the last token."""
    return not request.needs_prompt_scores and request.length_so_far > 1


def should_prefill_remotely(
    request: GenerateRequest, uncached_tokens: int, received_tokens: int = 0, is_idle: bool = False
) -> bool:
    """`uncached_tokens` includes the last token, which the generation worker always runs itself.

    `received_tokens` is how much of the prompt a context worker has computed for earlier requests. `is_idle` says that
    the generation worker has no other stream.
    """
    if not request.remote_prefill or not can_prefill_remotely(request):
        return False
    tokens_ahead = request.length_so_far - uncached_tokens - received_tokens
    if not request.max_local_turn or tokens_ahead == 0:
        threshold = request.max_local_prefill
    elif tokens_ahead < 0:
        threshold = 0
    elif is_idle:
        # A context worker would first have to compute all that this one is ahead by.
        threshold = max(request.max_local_turn, int(tokens_ahead / TOLERATED_OVERHEAD))
    else:
        threshold = request.max_local_turn
    return uncached_tokens > max(1, threshold)


def turn_threshold(threshold: int, has_streams: bool, tokens_per_block: int) -> int:
    """The `max_local_turn` that goes with an automatic threshold, for a model with a group that cannot rewind."""
    return max(threshold, BUSY_TURN_BLOCKS * tokens_per_block if has_streams else IDLE_TURN_TOKENS)


def auto_threshold(generation: WorkerStatus, context: WorkerStatus, has_streams: bool, tokens_ahead: int) -> int:
    """The most tokens that a generation worker should prefill locally, from both workers' measured speeds.

    `tokens_ahead` is the extra work that a remote prefill would wait for: the context worker's queue, and its
    reading or computing of what only the generation worker has cached.
    """
    token_seconds = generation.token_seconds or context.token_seconds
    if not token_seconds:
        return 0
    if has_streams:
        # A running stream may wait for as long as one more decode step, and no longer.
        return int(generation.decode_seconds / token_seconds)
    waiting_seconds = tokens_ahead * context.token_seconds
    overhead_seconds = context.transfer_seconds + generation.decode_seconds
    return int((waiting_seconds + overhead_seconds / TOLERATED_OVERHEAD) / token_seconds)
