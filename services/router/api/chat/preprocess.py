"""Checks a chat against the model, renders and tokenizes it, and says what the workers are to generate."""

from transom.services.router.api.chat.request import ChatRequest
from transom.services.router.api.prompts import encode_whole, salted_prompt, truncate, truncated_length
from transom.services.router.api.reply_size import check_reply_size
from transom.services.router.errors import ApiError
from transom.services.router.pipeline.output import OutputPlan, plan_output
from transom.services.router.pipeline.request import PreprocessedRequest, PromptJob
from transom.services.router.pipeline.served_model import ServedModel


def preprocess_chat(request: ChatRequest, model: ServedModel) -> PreprocessedRequest:
    """Prepare a chat's one prompt, with the grammar and the parser for its reply."""
    model.check_name(request.model)
    if request.max_tokens == 0:
        raise ApiError(400, f"{request.fields.max_tokens}: must be at least 1", request.fields.max_tokens)
    if request.output.mode == "required" and not request.output.functions:
        raise ApiError(400, "tool_choice requires a call, but there is no tool that may be called", "tool_choice")

    text = _render(request, model)
    tokens = _prompt_tokens(text, request, model)
    plan = _plan_output(text, request, model)
    preprocessed = PreprocessedRequest(
        jobs=[_job(tokens, plan, request, model)],
        n=request.n,
        stop_strings=request.stop_strings,
        has_logprobs=request.top_logprobs is not None,
        top_logprobs=request.top_logprobs or 0,
        prompt_logprobs=request.prompt_logprobs,
        priority=request.priority,
        reply=request.reply,
        new_parser=plan.new_parser,
        skip_special_tokens=request.output.skip_special_tokens,
    )
    check_reply_size(preprocessed, request.fields.max_tokens)
    return preprocessed


def count_prompt_tokens(request: ChatRequest, model: ServedModel) -> int:
    """Tell how long a chat's prompt is. Clients ask in order to shorten it, so it need not fit the context."""
    model.check_name(request.model)
    return len(encode_whole(_render(request, model), model, add_special_tokens=False))


def _render(request: ChatRequest, model: ServedModel) -> str:
    try:
        return model.chat_templates.render(request.chat)
    except ApiError as error:
        if error.param == "messages":
            error.param = request.fields.messages
        raise


def _prompt_tokens(text: str, request: ChatRequest, model: ServedModel) -> list[int]:
    # The template writes its own special tokens.
    if request.truncate_prompt_tokens is None:
        tokens = model.encode_prompt(text, add_special_tokens=False, field=request.fields.messages)
    else:
        reply_length = request.max_tokens or max(1, request.sampling.min_tokens)
        length = truncated_length(request.truncate_prompt_tokens, reply_length, model)
        tokens = truncate(encode_whole(text, model, add_special_tokens=False), length)
    model.check_prompt(tokens, request.max_tokens, request.fields.messages)
    return tokens


def _plan_output(prompt_text: str, request: ChatRequest, model: ServedModel) -> OutputPlan:
    chat = request.chat
    reply_format = model.chat_templates.reply_format(has_tools=bool(chat.tools))
    continued = (chat.messages[-1].get("content") or "") if chat.continue_final_message else None
    return plan_output(request.output, reply_format, prompt_text, model.tokenizer, model.stop_tokens, continued)


def _job(tokens: list[int], plan: OutputPlan, request: ChatRequest, model: ServedModel) -> PromptJob:
    max_tokens = request.max_tokens
    if max_tokens is None:
        max_tokens = request.sampling.default_max_tokens(model, len(tokens), usual=model.max_model_len)
    sampling = request.sampling.for_workers(model, max(request.top_logprobs or 0, request.prompt_logprobs or 0))
    request.sampling.check_can_end(max_tokens, plan.grammar)
    return PromptJob(
        prompt=salted_prompt(tokens, request.cache_salt),
        sampling=sampling,
        grammar=plan.grammar,
        is_grammar_optional=plan.is_grammar_optional,
        max_tokens=max_tokens,
        is_open_ended=request.max_tokens is None,
        score_prompt=request.prompt_logprobs is not None,
    )
