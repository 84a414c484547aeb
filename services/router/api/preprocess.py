"""Checks a body against the model, and turns it into what the workers are to generate."""

import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from hashlib import sha256

from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.tokens import token_buffer
from transom.services.router.api.fields import MAX_CHOICES
from transom.services.router.api.grammars import calls_grammar, json_grammar
from transom.services.router.api.requests import Body, ChatBody, CompletionBody, NamedTool
from transom.services.router.errors import ApiError
from transom.services.router.text.parsers.channels import CHANNEL, FINAL_HEADER, Channels
from transom.services.router.text.parsers.tool_calls import OPENING_TAG, ForcedCalls, Splitter, TaggedCalls
from transom.services.router.text.tokenizer import Tokenizer

DEFAULT_COMPLETION_TOKENS = 16


@dataclass(frozen=True)
class Prompt:
    request: GenerateRequest
    """For its first choice."""
    echo: str | None = None


@dataclass(frozen=True)
class Order:
    body: Body
    prompts: list[Prompt]
    has_logprobs: bool
    new_splitter: Callable[[], Splitter] = Splitter
    new_channels: Callable[[], Channels] | None = None


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int
    stop_tokens: tuple[int, ...]

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"the model {name[:200]!r} is not served here; {self.name!r} is"
            raise ApiError(404, message, "model", "model_not_found")

    def check_tokens(self, tokens: Collection[int], field: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocab_size:
                raise ApiError(400, f"{field}: token id {token} is outside the vocabulary of {self.vocab_size}", field)


def completion_order(body: CompletionBody, model: ServedModel) -> Order:
    model.check_name(body.model)
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise ApiError(400, f"the prompts times n are more than {MAX_CHOICES} choices", "n")
    if body.max_tokens == 0 and not body.echo:
        raise ApiError(400, "max_tokens: must be at least 1, unless echo is set", "max_tokens")
    grammar, prompts = _format_grammar(body), []
    for given in body.prompt:
        tokens = model.tokenizer.encode(given, body.add_special_tokens) if isinstance(given, str) else given
        room = _room_after(tokens, body.max_tokens, model, "prompt")
        default = min(room, max(DEFAULT_COMPLETION_TOKENS, body.min_tokens))
        max_tokens = default if body.max_tokens is None else body.max_tokens
        request = _request(body, model, tokens, max_tokens, body.logprobs or 0, grammar)
        if body.echo:
            request = request.model_copy(update={"score_prompt": body.logprobs is not None})
            echo = given if isinstance(given, str) else model.tokenizer.spell_out(given)
        prompts.append(Prompt(request, echo if body.echo else None))
    return Order(body, prompts, body.logprobs is not None)


def chat_order(body: ChatBody, model: ServedModel) -> Order:
    model.check_name(body.model)
    if (max_tokens := body.max_completion_tokens or body.max_tokens) == 0:
        raise ApiError(400, "max_tokens: must be at least 1", "max_tokens")
    text, new_channels = model.tokenizer.render(body), None
    has_channels = CHANNEL in model.tokenizer.template_for(bool(body.tools))
    grammar, new_splitter = _tool_handling(body, model.tokenizer, has_channels)
    if has_channels and not body.continue_final_message:
        if grammar:
            text += FINAL_HEADER  # a grammar binds the whole reply, so that has to be the answer itself
        else:
            new_channels = partial(Channels, bool(body.tools) and body.tool_choice == "auto")
    # The template writes its own special tokens.
    tokens = model.tokenizer.encode(text, add_special_tokens=False)
    room = _room_after(tokens, max_tokens, model, "messages")
    request = _request(body, model, tokens, max_tokens or room, body.top_logprobs, grammar)
    return Order(body, [Prompt(request)], body.logprobs, new_splitter, new_channels)


def _format_grammar(body: Body) -> str | None:
    schema = body.response_format.required_schema()
    return None if schema is None else json_grammar(schema)


def _tool_handling(
    body: ChatBody, tokenizer: Tokenizer, has_channels: bool
) -> tuple[str | None, Callable[[], Splitter]]:
    choice, functions = body.tool_choice, [tool.function for tool in body.tools]
    if choice == "none" or (choice == "auto" and not functions):
        return _format_grammar(body), Splitter
    if choice == "auto":
        template = tokenizer.template_for(has_tools=True)
        if not has_channels and (OPENING_TAG not in template or "<function=" in template):
            message = (
                f'tool_choice "auto" is not supported: the chat template does not ask for JSON in {OPENING_TAG} tags; '
                'name a tool, use "required", or serve with --chat-template'
            )
            raise ApiError(400, message, "tool_choice")
        if body.response_format.type != "text":
            raise ApiError(400, 'response_format is not supported together with tool_choice "auto"', "response_format")
        return None, Splitter if has_channels else partial(TaggedCalls, body.parallel_tool_calls)
    if isinstance(choice, NamedTool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions:
        raise ApiError(400, "tool_choice asks for a function that is not in tools", "tool_choice")
    return calls_grammar(functions, choice == "required" and body.parallel_tool_calls), ForcedCalls


def _room_after(prompt: list[int], max_tokens: int | None, model: ServedModel, field: str) -> int:
    """Check the prompt, and return how many tokens may follow it."""
    limit, wanted = model.max_model_len, 1 if max_tokens is None else max_tokens
    if not prompt:
        raise ApiError(400, "the prompt is empty", field)
    if len(prompt) + wanted > limit:
        message = (
            f"the maximum context length is {limit} tokens, but the prompt has {len(prompt)} "
            f"and the reply needs room for {wanted}"
        )
        raise ApiError(400, message, field, "context_length_exceeded")
    model.check_tokens(prompt, field)
    return limit - len(prompt)


def _request(
    body: Body, model: ServedModel, prompt: list[int], max_tokens: int, top_logprobs: int, grammar: str | None
) -> GenerateRequest:
    bias = {int(token): value for token, value in body.logit_bias.items()}
    model.check_tokens(bias, "logit_bias")
    model.check_tokens(body.stop_token_ids, "stop_token_ids")
    if body.min_tokens > max_tokens:
        raise ApiError(400, f"min_tokens is more than the {max_tokens} tokens that the reply may have", "min_tokens")
    for field in ("min_tokens", "ignore_eos"):
        if grammar and getattr(body, field):
            raise ApiError(
                400, f"{field} is not supported with JSON or a forced tool, which must be able to end", field
            )
    sampling = Sampling(
        **body.model_dump(include={"temperature", "top_p", "min_p", "min_tokens"}),
        **body.model_dump(include={"presence_penalty", "frequency_penalty", "repetition_penalty"}),
        seed=secrets.randbits(64) if body.seed is None else body.seed % (1 << 64),
        top_k=body.top_k if 0 < body.top_k < model.vocab_size else 0,
        top_logprobs=top_logprobs,
        logit_bias=tuple(bias.items()),
        stop_tokens=(*body.stop_token_ids, *(() if body.ignore_eos else model.stop_tokens)),
    )
    return GenerateRequest(
        prompt=token_buffer(prompt).tobytes(),
        max_tokens=max_tokens,
        sampling=sampling,
        grammar=grammar,
        is_open_ended=body.max_tokens is None and not (isinstance(body, ChatBody) and body.max_completion_tokens),
        salt=sha256(body.cache_salt.encode()).digest() if body.cache_salt else b"",
    )
