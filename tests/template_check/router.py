"""The router's own code for chat completions, in process, in front of a model that writes what it is told to."""

import asyncio
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from llguidance import LLTokenizer

from support.reciting import small_tokenizer
from template_check.spelling import SPECIAL_TOKENS
from transom.proto.generate import Token
from transom.services.generation.grammars.host import compile_grammar
from transom.services.router.api.bodies import parse_body
from transom.services.router.api.openai.chat_completions import ChatReply, preprocess_chat_completion
from transom.services.router.api.openai.requests import ChatBody
from transom.services.router.pipeline.postprocess import Postprocessor
from transom.services.router.pipeline.served_model import ServedModel
from transom.services.router.text.templates import ChatTemplates
from transom.services.router.text.tokenizer import Tokenizer

_MAX_MODEL_LEN = 1 << 16


class RefusedError(Exception):
    """The grammar would not have let the model write its reply."""


def train_tokenizer(source, special_markers=()):
    """Make a tokenizer whose tokens are pieces of the template, so that some straddle the markers that are text."""
    pretrained = small_tokenizer([source], source, SPECIAL_TOKENS["eos_token"], special_markers)
    pretrained.add_special_tokens(SPECIAL_TOKENS)
    with TemporaryDirectory() as folder:
        pretrained.save_pretrained(folder)
        return Tokenizer(Path(folder))


class Router:
    def __init__(self, source, special_markers, ends):
        self.tokenizer = train_tokenizer(source, [*special_markers, *ends])
        backend = self.tokenizer.pretrained.backend_tokenizer
        end_tokens = tuple(map(backend.token_to_id, ends))
        self._vocabulary = LLTokenizer(backend.to_str(), eos_token=list(end_tokens))
        templates = ChatTemplates(self.tokenizer)
        self._model = ServedModel("m", self.tokenizer, templates, backend.get_vocab_size(), _MAX_MODEL_LEN, end_tokens)

    def preprocess(self, **fields):
        return preprocess_chat_completion(parse_body(ChatBody, json.dumps(fields).encode()), self._model)

    def prompt_of(self, request):
        return self.tokenizer.decode_with_special_tokens(request.jobs[0].prompt.tokens.tolist())

    def generate(self, request, tokens):
        """Return the reply's choice as a whole, and as a client puts it together from the stream."""
        [job] = request.jobs
        if job.grammar:
            self._follow(job.grammar, tokens)
        postprocessor = Postprocessor(0, request, job, self.tokenizer)
        deltas = []
        for token in tokens:
            finish = "stop" if token in job.sampling.stop_tokens else None
            deltas.append(postprocessor.add(Token(id=token, logprob=0, finish=finish)))
            if deltas[-1].finish:
                break
        return asyncio.run(self._write(request, deltas))

    def _follow(self, grammar, tokens):
        matcher, _ = compile_grammar(self._vocabulary, grammar)
        for place, token in enumerate(tokens):
            is_allowed = matcher.compute_bitmask()[token // 8] & (1 << token % 8)
            if not is_allowed or not matcher.consume_token(token):
                rest = self.tokenizer.decode_with_special_tokens(tokens[place:])
                raise RefusedError(f"the grammar refuses {rest!r} {matcher.get_error()}")

    async def _write(self, request, deltas):
        async def batches():
            yield deltas

        body = b"".join(await ChatReply(request, self._model).whole(batches()))
        stream = b"".join([events async for events in ChatReply(request, self._model).events(batches())])
        chunks = [json.loads(line.removeprefix(b"data: ")) for line in stream.split(b"\n\n")[:-2]]
        return json.loads(body)["choices"][0], _joined([chunk["choices"][0] for chunk in chunks])


def _joined(choices):
    message = {"content": "", "reasoning_content": "", "tool_calls": []}
    for choice in choices:
        delta = choice["delta"]
        message["content"] += delta.get("content") or ""
        message["reasoning_content"] += delta.get("reasoning_content", "")
        for call in delta.get("tool_calls", []):
            if "id" in call:
                message["tool_calls"].append(call)
            else:
                message["tool_calls"][call["index"]]["function"]["arguments"] += call["function"]["arguments"]
    return {"message": message, "finish_reason": choices[-1]["finish_reason"]}
