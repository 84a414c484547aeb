"""The shapes of log-probabilities: OpenAI's for completions and for chat, and vLLM's for a prompt.

`top_count` is how many alternatives the client asked for. A token may have come with more.
"""

from collections.abc import Iterator

from transom.services.router.api.bodies import Json
from transom.services.router.pipeline.postprocess import PlacedToken
from transom.services.router.pipeline.scored_prompt import ScoredPrompt
from transom.services.router.text.tokenizer import Tokenizer

# JSON has no -inf. This is OpenAI's value for a token that is all but impossible.
LOWEST_LOGPROB = -9999.0


def completion_logprobs(tokens: list[PlacedToken], top_count: int, tokenizer: Tokenizer) -> Json:
    """Write a completion's logprobs. The first token of an echoed prompt has no score, and gets nulls."""
    return {
        "tokens": [tokenizer.token_text(token.id) for token in tokens],
        "token_logprobs": [None if token.logprob is None else max(token.logprob, LOWEST_LOGPROB) for token in tokens],
        "top_logprobs": [_top_logprobs_by_text(token, top_count, tokenizer) for token in tokens],
        "text_offset": [token.text_offset for token in tokens],
    }


def _top_logprobs_by_text(chosen: PlacedToken, top_count: int, tokenizer: Tokenizer) -> dict[str, float] | None:
    """List the likeliest tokens and the chosen one. Of tokens with the same text, the likeliest counts."""
    if chosen.logprob is None:
        return None
    logprobs: dict[str, float] = {}
    for token, logprob in (*chosen.top[:top_count], (chosen.id, chosen.logprob)):
        logprobs.setdefault(tokenizer.token_text(token), max(logprob, LOWEST_LOGPROB))
    return logprobs


def chat_logprobs(tokens: list[PlacedToken], top_count: int, tokenizer: Tokenizer) -> Json:
    entries = []
    for chosen in tokens:
        if chosen.logprob is None:
            continue
        entry = _chat_entry(chosen.id, chosen.logprob, tokenizer)
        entry["top_logprobs"] = [_chat_entry(token, logprob, tokenizer) for token, logprob in chosen.top[:top_count]]
        entries.append(entry)
    return {"content": entries}


def _chat_entry(token: int, logprob: float, tokenizer: Tokenizer) -> Json:
    return {
        "token": tokenizer.token_text(token),
        "logprob": max(logprob, LOWEST_LOGPROB),
        "bytes": list(tokenizer.token_bytes(token)),
    }


def prompt_logprobs(prompt: ScoredPrompt, top_count: int, tokenizer: Tokenizer) -> Iterator[Json | None]:
    """Give an object for each place in the prompt, with the token there and the likeliest ones under their ids."""
    yield None  # nothing predicts the first token
    for score in prompt.scores():
        place = {str(score.id): _ranked_entry(score.id, score.logprob, score.rank, tokenizer)}
        for rank, (token, logprob) in enumerate(score.top[:top_count], start=1):
            place[str(token)] = _ranked_entry(token, logprob, rank, tokenizer)
        yield place


def _ranked_entry(token: int, logprob: float, rank: int | None, tokenizer: Tokenizer) -> Json:
    return {"logprob": max(logprob, LOWEST_LOGPROB), "rank": rank, "decoded_token": tokenizer.token_text(token)}
