"""The limits on the size of a reply, which the router has to hold whole unless it is streamed."""

from transom.services.router.api.limits import MAX_REPLY_BYTES, MAX_REPLY_LOGPROBS, MAX_REPLY_TOKENS
from transom.services.router.errors import LimitError
from transom.services.router.pipeline.request import PreprocessedRequest, PromptJob

_ADVICE = 'set "stream": true, or ask for less in one request'


def check_reply_size(request: PreprocessedRequest, max_tokens_field: str = "max_tokens") -> None:
    """Refuse, before any work, a request that asks for too large a reply."""
    scored_tokens = sum(len(job.prompt.tokens) for job in request.jobs if job.score_prompt)
    prompt_logprobs = scored_tokens * (1 + request.jobs[0].sampling.top_logprobs)
    field = "logprobs" if request.prompt_logprobs is None else "prompt_logprobs"
    # These all come before a prompt's first token, so even a stream has to hold them.
    if prompt_logprobs > MAX_REPLY_LOGPROBS:
        message = f"the reply would have {prompt_logprobs} log-probabilities of prompts"
        advice = f"send fewer prompts in one request, or lower {field}"
        raise LimitError(f"{message}; the limit is {MAX_REPLY_LOGPROBS}: {advice}", field)
    if request.reply.is_streamed:
        return

    tokens = request.n * sum(map(_tokens_asked_for, request.jobs))
    logprobs = request.n * prompt_logprobs + tokens * request.logprobs_per_token
    echo_bytes = request.n * sum(len(job.echo.encode()) for job in request.jobs if job.echo)
    _check(logprobs, MAX_REPLY_LOGPROBS, "log-probabilities", field)
    _check(tokens, MAX_REPLY_TOKENS, "tokens", max_tokens_field)
    _check(echo_bytes, MAX_REPLY_BYTES, "bytes of echoed prompts", "echo")


def check_gathered_bytes(size: int) -> None:
    """End a request whose reply turns out too large, as one without `max_tokens` can."""
    if size > MAX_REPLY_BYTES:
        raise LimitError(f"the reply has grown past the limit of {MAX_REPLY_BYTES} bytes without a stream: {_ADVICE}")


def _tokens_asked_for(job: PromptJob) -> int:
    """A reply without `max_tokens` seldom fills the context, unless no token can stop it."""
    if job.is_open_ended and job.sampling.stop_tokens:
        return max(1, job.sampling.min_tokens)
    return job.max_tokens


def _check(count: int, limit: int, unit: str, field: str) -> None:
    if count > limit:
        raise LimitError(
            f"the reply could have {count} {unit}; the limit without a stream is {limit}: {_ADVICE}", field
        )
