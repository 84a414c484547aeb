"""Asks a generation worker for a reply, as a router would."""

import httpx

from support.reference import Answer
from support.waiting import PATIENCE_SECONDS
from transom.proto.codec import decode, encode
from transom.proto.generate import FRAME_HEADER_BYTES, GenerateRequest, KeepAlive, Sampling, Token
from transom.proto.tokens import token_buffer


def generate(generation, context, prompt, max_tokens=4):
    """The answer, and how many tokens were reused."""
    request = GenerateRequest(
        prompt=token_buffer(prompt).tobytes(),
        max_tokens=max_tokens,
        sampling=Sampling(seed=0, temperature=0),
        remote_prefill=context is not None,
        contexts=(context.info,) if context else (),
    )
    data, outputs = (
        httpx.post(f"{generation.url}/generate", content=encode(request), timeout=PATIENCE_SECONDS).content,
        [],
    )
    while data:
        end = FRAME_HEADER_BYTES + int.from_bytes(data[:FRAME_HEADER_BYTES], "little")
        outputs.append(decode(data[FRAME_HEADER_BYTES:end], Token, KeepAlive))
        data = data[end:]
    tokens = [each for each in outputs if isinstance(each, Token)]
    return Answer([token.id for token in tokens], [token.logprob for token in tokens]), tokens[0].reused_tokens
