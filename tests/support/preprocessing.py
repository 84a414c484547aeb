"""Preprocessing in the test's own process, for what needs no server."""

import json
from functools import cache

from support.checkpoints import SMOLLM
from transom.proto.generate import Token
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.router.api.bodies import parse_body
from transom.services.router.api.openai.chat_completions import preprocess_chat_completion
from transom.services.router.api.openai.completions import preprocess_completion
from transom.services.router.api.openai.requests import ChatBody, CompletionBody
from transom.services.router.pipeline.postprocess import Postprocessor
from transom.services.router.pipeline.served_model import ServedModel
from transom.services.router.text.templates import ChatTemplates
from transom.services.router.text.tokenizer import Tokenizer

CONTEXT = 1 << 17


@cache
def smollm_with(template=None):
    """The router's view of SmolLM2, with its own chat template or this one."""
    tokenizer = Tokenizer(find_checkpoint(SMOLLM, None).folder, CONTEXT)
    return ServedModel("m", tokenizer, ChatTemplates(tokenizer, template), 49152, CONTEXT, stop_tokens=(2,))


def preprocess(model, **fields):
    """Preprocess a chat completion if the fields have `messages`, and else a completion."""
    data = json.dumps(fields).encode()
    if "messages" in fields:
        return preprocess_chat_completion(parse_body(ChatBody, data), model)
    return preprocess_completion(parse_body(CompletionBody, data), model)


def prompt_text(model, **fields):
    [job] = preprocess(model, **fields).jobs
    return model.tokenizer.decode_with_special_tokens(job.prompt.tokens.tolist())


async def recited(text, request, model):
    """Yield the batches of deltas of a model that writes `text`, and then ends its turn."""
    postprocessor = Postprocessor(0, request, request.jobs[0], model.tokenizer)
    for token in model.tokenizer.encode(text, add_special_tokens=False):
        yield [postprocessor.add(Token(id=token, logprob=0.0))]
    yield [postprocessor.add(Token(id=model.stop_tokens[0], logprob=0.0, finish="stop"))]
