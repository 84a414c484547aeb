"""OpenAI's two shapes for a choice's `logprobs`: lists side by side in completions, and an entry a token in chat."""

from transom.services.router.api.bodies import Json
from transom.services.router.fleet.attempt import AnyToken
from transom.services.router.pipeline.postprocess import PlacedToken
from transom.services.router.text.tokenizer import Tokenizer

# JSON has no -inf. This is OpenAI's value for a token that is all but impossible.
LOWEST_LOGPROB = -9999.0


def completion_logprobs(tokens: list[PlacedToken], tokenizer: Tokenizer) -> Json:
    """Write a completion's logprobs. The first token of an echoed prompt has no score, and gets nulls."""
    scores = [token.score for token in tokens]
    return {
        "tokens": [tokenizer.token_text(token.id) for token in tokens],
        "token_logprobs": [None if score is None else max(score.logprob, LOWEST_LOGPROB) for score in scores],
        "top_logprobs": [None if score is None else _top_logprobs_by_text(score, tokenizer) for score in scores],
        "text_offset": [token.text_offset for token in tokens],
    }


def _top_logprobs_by_text(score: AnyToken, tokenizer: Tokenizer) -> dict[str, float]:
    """List the likeliest tokens and the chosen one. Of tokens with the same text, the likeliest counts."""
    logprobs: dict[str, float] = {}
    for token, logprob in (*score.top, (score.id, score.logprob)):
        logprobs.setdefault(tokenizer.token_text(token), max(logprob, LOWEST_LOGPROB))
    return logprobs


def chat_logprobs(tokens: list[PlacedToken], tokenizer: Tokenizer) -> Json:
    entries = []
    for _, score, _ in tokens:
        if score is None:
            continue
        entry = _chat_entry(score.id, score.logprob, tokenizer)
        entry["top_logprobs"] = [_chat_entry(token, logprob, tokenizer) for token, logprob in score.top]
        entries.append(entry)
    return {"content": entries}


def _chat_entry(token: int, logprob: float, tokenizer: Tokenizer) -> Json:
    return {
        "token": tokenizer.token_text(token),
        "logprob": max(logprob, LOWEST_LOGPROB),
        "bytes": list(tokenizer.token_bytes(token)),
    }
