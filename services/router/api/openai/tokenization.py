"""Answers `/tokenize` and `/detokenize`, which need no worker."""

from fastapi import Response
from fastapi.responses import JSONResponse

from transom.services.router.api.chat.prompt import write_prompt
from transom.services.router.api.limits import MAX_DETOKENIZED_BYTES
from transom.services.router.api.openai.requests import DetokenizeBody, TokenizeBody
from transom.services.router.api.prompts import encode_whole
from transom.services.router.errors import LimitError
from transom.services.router.pipeline.served_model import ServedModel


def answer_tokenize(body: TokenizeBody, model: ServedModel) -> Response:
    """Give the tokens that a completion of this prompt, or a chat with these messages, would start from."""
    model.check_name(body.model)
    text = body.prompt
    if text is None:
        text = write_prompt(body.to_chat(), model, "messages").text
    add_special_tokens = body.add_special_tokens
    if add_special_tokens is None:
        # A template writes its own special tokens.
        add_special_tokens = body.prompt is not None

    tokens = encode_whole(text, model, add_special_tokens)
    names = [model.tokenizer.token_text(token) for token in tokens] if body.return_token_strs else None
    return JSONResponse(
        {"count": len(tokens), "max_model_len": model.max_model_len, "tokens": tokens, "token_strs": names}
    )


def answer_detokenize(body: DetokenizeBody, model: ServedModel) -> Response:
    model.check_name(body.model)
    model.check_tokens(body.tokens, "tokens")
    if model.text_bytes(body.tokens) > MAX_DETOKENIZED_BYTES:
        raise LimitError(f"the text of the tokens has more than the limit of {MAX_DETOKENIZED_BYTES} bytes", "tokens")
    return JSONResponse({"prompt": model.tokenizer.decode_with_special_tokens(body.tokens)})
