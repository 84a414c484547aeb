"""Checks a body against the model, tokenizes it, and says what the workers are to generate."""

import secrets
from functools import partial
from hashlib import sha256

from transom.proto.generate import Sampling
from transom.proto.prompt import Prompt
from transom.proto.tokens import token_buffer
from transom.services.router.api.limits import MAX_CHOICES, MAX_DETOKENIZED_BYTES, MAX_PROMPT_TOKENS
from transom.services.router.api.openai.requests import Body, ChatBody, CompletionBody
from transom.services.router.api.openai.structured import chat_output_format, response_format_grammar
from transom.services.router.api.reply_size import check_reply_size
from transom.services.router.errors import ApiError, LimitError
from transom.services.router.pipeline.request import PreprocessedRequest, PromptJob, ReplyOptions
from transom.services.router.pipeline.served_model import ServedModel
from transom.services.router.text.parsers.harmony import FINAL_HEADER, HarmonyParser
from transom.services.router.text.templates import uses_harmony

DEFAULT_COMPLETION_TOKENS = 16


def preprocess_completion(body: CompletionBody, model: ServedModel) -> PreprocessedRequest:
    """Prepare a request to `/v1/completions`, which may have many prompts."""
    model.check_name(body.model)
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise LimitError(f"the prompts times n are more than {MAX_CHOICES} choices", "n")
    if body.max_tokens == 0 and not body.echo:
        raise ApiError(400, "max_tokens: must be at least 1, unless echo is set", "max_tokens")
    grammar = response_format_grammar(body)
    request = PreprocessedRequest(
        jobs=_completion_jobs(body, model, grammar),
        n=body.n,
        stop_strings=body.stop,
        has_logprobs=body.logprobs is not None,
        priority=body.priority,
        reply=_reply_options(body),
    )
    check_reply_size(request)
    return request


def _completion_jobs(body: CompletionBody, model: ServedModel, grammar: str | None) -> list[PromptJob]:
    """Prepare each prompt, which is given as text or as token ids, until they are too large together."""
    sampling = _sampling(body, model, top_logprobs=body.logprobs or 0)
    jobs = []
    token_count = 0
    detokenized_bytes = 0
    for given in body.prompt:
        tokens = model.encode_prompt(given, body.add_special_tokens, "prompt") if isinstance(given, str) else given
        model.check_prompt(tokens, body.max_tokens, "prompt")
        token_count += len(tokens)
        if token_count > MAX_PROMPT_TOKENS:
            raise LimitError(f"the prompts together have more than the limit of {MAX_PROMPT_TOKENS} tokens", "prompt")
        if body.echo and not isinstance(given, str):
            detokenized_bytes += model.text_bytes(tokens)
            if detokenized_bytes > MAX_DETOKENIZED_BYTES:
                raise LimitError(f"the prompts' text has more than the limit of {MAX_DETOKENIZED_BYTES} bytes", "echo")
        jobs.append(_completion_job(given, tokens, body, model, sampling, grammar))
    return jobs


def _completion_job(
    given: str | list[int],
    tokens: list[int],
    body: CompletionBody,
    model: ServedModel,
    sampling: Sampling,
    grammar: str | None,
) -> PromptJob:
    max_tokens = body.max_tokens
    if max_tokens is None:
        room = model.max_model_len - len(tokens)
        max_tokens = min(room, max(DEFAULT_COMPLETION_TOKENS, body.min_tokens))
    _check_can_end(body, max_tokens, grammar)

    echo = None
    if body.echo:
        echo = given if isinstance(given, str) else model.tokenizer.decode_with_special_tokens(given)
    return PromptJob(
        prompt=_prompt(tokens, body),
        # Prompts that are equal get different replies unless there is a seed. The copies share the lists of tokens.
        sampling=sampling.model_copy(update={"seed": _seed(body)}),
        max_tokens=max_tokens,
        is_open_ended=body.max_tokens is None,
        grammar=grammar,
        echo=echo,
        score_prompt=body.echo and body.logprobs is not None,
    )


def preprocess_chat(body: ChatBody, model: ServedModel) -> PreprocessedRequest:
    """Prepare a request to `/v1/chat/completions`: render its one prompt, and choose the parsers for the reply."""
    model.check_name(body.model)
    if body.token_limit == 0:
        raise ApiError(400, "max_tokens: must be at least 1", "max_tokens")
    text = model.chat_templates.render(body.to_chat())
    template = model.chat_templates.source(has_tools=bool(body.tools))
    output_format = chat_output_format(body, template)

    new_harmony_parser = None
    if uses_harmony(template) and not body.continue_final_message:
        if output_format.grammar:
            text += FINAL_HEADER  # a grammar binds the whole reply, so that has to be the answer itself
        else:
            new_harmony_parser = partial(HarmonyParser, body.allows_auto_calls)

    request = PreprocessedRequest(
        jobs=[_chat_job(text, body, model, output_format.grammar)],
        n=body.n,
        # The text of forced calls is in a format of our own, which is not the client's to cut.
        stop_strings=[] if output_format.forces_calls else body.stop,
        has_logprobs=body.logprobs,
        priority=body.priority,
        reply=_reply_options(body),
        new_tool_parser=output_format.new_tool_parser,
        new_harmony_parser=new_harmony_parser,
    )
    check_reply_size(request)
    return request


def _chat_job(text: str, body: ChatBody, model: ServedModel, grammar: str | None) -> PromptJob:
    """Prepare a chat's rendered prompt. Without a limit, the reply may fill the rest of the context."""
    # The template writes its own special tokens.
    tokens = model.encode_prompt(text, add_special_tokens=False, field="messages")
    model.check_prompt(tokens, body.token_limit, "messages")

    max_tokens = body.token_limit
    if max_tokens is None:
        max_tokens = model.max_model_len - len(tokens)
    sampling = _sampling(body, model, body.top_logprobs)
    _check_can_end(body, max_tokens, grammar)
    is_open_ended = body.token_limit is None
    return PromptJob(_prompt(tokens, body), sampling, grammar, max_tokens, is_open_ended)


def _prompt(tokens: list[int], body: Body) -> Prompt:
    salt = sha256(body.cache_salt.encode()).digest() if body.cache_salt else b""
    return Prompt(token_buffer(tokens), salt)


def _sampling(body: Body, model: ServedModel, top_logprobs: int) -> Sampling:
    """Check and collect the sampling parameters. The seed is fixed here, so that any worker can continue a stream."""
    logit_bias = {int(token): bias for token, bias in body.logit_bias.items()}
    model.check_tokens(logit_bias, "logit_bias")
    model.check_tokens(body.stop_token_ids, "stop_token_ids")
    eos_tokens = () if body.ignore_eos else model.stop_tokens
    return Sampling(
        seed=_seed(body),
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k if 0 < body.top_k < model.vocab_size else 0,
        min_p=body.min_p,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias=tuple(logit_bias.items()),
        stop_tokens=(*body.stop_token_ids, *eos_tokens),
        min_tokens=body.min_tokens,
        top_logprobs=top_logprobs,
    )


def _seed(body: Body) -> int:
    return secrets.randbits(64) if body.seed is None else body.seed % (1 << 64)


def _reply_options(body: Body) -> ReplyOptions:
    usage = body.stream_options
    return ReplyOptions(
        is_streamed=body.stream,
        has_token_ids=body.return_token_ids,
        has_final_usage=usage.include_usage,
        has_running_usage=usage.include_usage and usage.continuous_usage_stats,
    )


def _check_can_end(body: Body, max_tokens: int, grammar: str | None) -> None:
    """Refuse fields that would keep a reply from ending where its length or its grammar says that it must."""
    if body.min_tokens > max_tokens:
        raise ApiError(400, f"min_tokens is more than the {max_tokens} tokens that the reply may have", "min_tokens")
    if grammar and (body.min_tokens or body.ignore_eos):
        field = "min_tokens" if body.min_tokens else "ignore_eos"
        raise ApiError(400, f"{field} is not supported with JSON or a forced tool, which must be able to end", field)
