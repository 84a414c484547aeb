"""OpenAI's two shapes for a choice's `logprobs`: lists side by side in completions, and an entry a token in chat."""

from transom.services.router.api.bodies import Json
from transom.services.router.pipeline.postprocess import PlacedToken
from transom.services.router.text.tokenizer import Tokenizer

# JSON has no -inf. This is OpenAI's value for a token that is all but impossible.
LOWEST_LOGPROB = -9999.0


def completion_logprobs(tokens: list[PlacedToken], tokenizer: Tokenizer) -> Json:
    """Write a completion's logprobs. The first token of an echoed prompt has no score, and gets nulls."""
    return {
        "tokens": [tokenizer.token_text(token.id) for token in tokens],
        "token_logprobs": [None if token.logprob is None else max(token.logprob, LOWEST_LOGPROB) for token in tokens],
        "top_logprobs": [_top_logprobs_by_text(token, tokenizer) for token in tokens],
        "text_offset": [token.text_offset for token in tokens],
    }


def _top_logprobs_by_text(chosen: PlacedToken, tokenizer: Tokenizer) -> dict[str, float] | None:
    """List the likeliest tokens and the chosen one. Of tokens with the same text, the likeliest counts."""
    if chosen.logprob is None:
        return None
    logprobs: dict[str, float] = {}
    for token, logprob in (*chosen.top, (chosen.id, chosen.logprob)):
        logprobs.setdefault(tokenizer.token_text(token), max(logprob, LOWEST_LOGPROB))
    return logprobs


def chat_logprobs(tokens: list[PlacedToken], tokenizer: Tokenizer) -> Json:
    entries = []
    for chosen in tokens:
        if chosen.logprob is None:
            continue
        entry = _chat_entry(chosen.id, chosen.logprob, tokenizer)
        entry["top_logprobs"] = [_chat_entry(token, logprob, tokenizer) for token, logprob in chosen.top]
        entries.append(entry)
    return {"content": entries}


def _chat_entry(token: int, logprob: float, tokenizer: Tokenizer) -> Json:
    return {
        "token": tokenizer.token_text(token),
        "logprob": max(logprob, LOWEST_LOGPROB),
        "bytes": list(tokenizer.token_bytes(token)),
    }
