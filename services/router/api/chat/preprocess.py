"""Checks a chat against the model, renders and tokenizes it, and says what the workers are to generate."""

from dataclasses import replace

from transom.proto.prompt import Prompt
from transom.services.router.api.chat.prompt import ChatPrompt, write_prompt
from transom.services.router.api.chat.request import ChatRequest
from transom.services.router.api.prompts import encode_whole, salted_prompt, truncate_between_tiles, truncated_length
from transom.services.router.api.reply_size import check_reply_size
from transom.services.router.api.retention import retention_ranges
from transom.services.router.errors import ApiError
from transom.services.router.pipeline.output import OutputPlan, plan_output
from transom.services.router.pipeline.request import PreprocessedRequest, PromptJob
from transom.services.router.pipeline.served_model import ServedModel


def preprocess_chat(request: ChatRequest, model: ServedModel) -> PreprocessedRequest:
    """Prepare a chat's one prompt, with the grammar and the parser for its reply."""
    adapter_name = model.check_name(request.model)
    if request.max_tokens == 0:
        raise ApiError(400, f"{request.fields.max_tokens}: must be at least 1", request.fields.max_tokens)
    if request.output.mode == "required" and not request.output.functions:
        raise ApiError(400, "tool_choice requires a call, but there is no tool that may be called", "tool_choice")

    written = write_prompt(request.chat, model, request.fields.messages)
    prompt = _encode(written, request, model)
    plan = _plan_output(written.text, request, model)
    preprocessed = PreprocessedRequest(
        jobs=[_job(prompt, plan, request, model)],
        n=request.n,
        stop_strings=request.stop_strings,
        has_logprobs=request.top_logprobs is not None,
        top_logprobs=request.top_logprobs or 0,
        prompt_logprobs=request.prompt_logprobs,
        priority=request.priority,
        reply=request.reply,
        new_parser=plan.new_parser,
        skip_special_tokens=request.output.skip_special_tokens,
        adapter_name=adapter_name,
    )
    check_reply_size(preprocessed, request.fields.max_tokens)
    return preprocessed


def count_prompt_tokens(request: ChatRequest, model: ServedModel) -> int:
    """Tell how long a chat's prompt is. Clients ask in order to shorten it, so it need not fit the context."""
    model.check_name(request.model)
    written = write_prompt(request.chat, model, request.fields.messages)
    return len(encode_whole(written.text, model, add_special_tokens=False))


def _encode(written: ChatPrompt, request: ChatRequest, model: ServedModel) -> Prompt:
    field = request.fields.messages
    # The template writes its own special tokens.
    if request.truncate_prompt_tokens is None:
        tokens = model.encode_prompt(written.text, add_special_tokens=False, field=field)
        tiles = written.tiles(tokens, field)
    else:
        reply_length = request.max_tokens or max(1, request.sampling.min_tokens)
        length = truncated_length(request.truncate_prompt_tokens, reply_length, model)
        tokens = encode_whole(written.text, model, add_special_tokens=False)
        tokens, tiles = truncate_between_tiles(tokens, written.tiles(tokens, field), length)
    model.check_prompt(tokens, request.max_tokens, field)
    return salted_prompt(tokens, request.cache_salt, tiles)


def _plan_output(prompt_text: str, request: ChatRequest, model: ServedModel) -> OutputPlan:
    chat = request.chat
    reply_format = model.chat_templates.reply_format(has_tools=bool(chat.tools))
    continued = chat.continued_text()
    wishes = request.output
    # A grammar keeps to a schema's order, so a model that saw another would lose the arguments that it passes over.
    if sort := model.chat_templates.schema_sorter(chat.tools):
        functions = [each._replace(parameters=sort(each.parameters)) for each in wishes.functions]
        wishes = replace(wishes, functions=functions)
    return plan_output(wishes, reply_format, prompt_text, model.tokenizer, model.stop_tokens, continued)


def _job(prompt: Prompt, plan: OutputPlan, request: ChatRequest, model: ServedModel) -> PromptJob:
    max_tokens = request.max_tokens
    if max_tokens is None:
        max_tokens = request.sampling.default_max_tokens(model, len(prompt.tokens), usual=model.max_model_len)
    sampling = request.sampling.for_workers(model, max(request.top_logprobs or 0, request.prompt_logprobs or 0))
    request.sampling.check_can_end(max_tokens, plan.grammar)
    return PromptJob(
        prompt=prompt,
        sampling=sampling,
        grammar=plan.grammar,
        is_grammar_optional=plan.is_grammar_optional,
        max_tokens=max_tokens,
        is_open_ended=request.max_tokens is None,
        score_prompt=request.prompt_logprobs is not None,
        retention=retention_ranges(request.retention, len(prompt.tokens)),
    )
