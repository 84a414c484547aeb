"""`/v1/completions`: what the workers are to generate for a body's prompts, and the shape of the reply."""

from transom.services.router.api.bodies import Json
from transom.services.router.api.encoding import with_field
from transom.services.router.api.limits import MAX_CHOICES, MAX_DETOKENIZED_BYTES, MAX_PROMPT_TOKENS
from transom.services.router.api.openai.logprobs import completion_logprobs
from transom.services.router.api.openai.replies import ChoicesReply
from transom.services.router.api.openai.requests import CompletionBody
from transom.services.router.api.prompts import encode_whole, salted_prompt, truncate, truncated_length
from transom.services.router.api.reply_size import check_reply_size
from transom.services.router.api.retention import retention_ranges
from transom.services.router.errors import ApiError, LimitError
from transom.services.router.pipeline.grammars import constraint_grammar
from transom.services.router.pipeline.postprocess import ChoiceDelta, PlacedToken
from transom.services.router.pipeline.request import PreprocessedRequest, PromptJob
from transom.services.router.pipeline.served_model import ServedModel

DEFAULT_COMPLETION_TOKENS = 16


def preprocess_completion(body: CompletionBody, model: ServedModel) -> PreprocessedRequest:
    """Prepare a request that may have many prompts."""
    adapter_name = model.check_name(body.model)
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise LimitError(f"the prompts times n are more than {MAX_CHOICES} choices", "n")
    if body.max_tokens == 0 and not body.echo:
        raise ApiError(400, "max_tokens: must be at least 1, unless echo is set", "max_tokens")
    jobs = _Jobs(body, model)
    request = PreprocessedRequest(
        jobs=[jobs.prepare(prompt) for prompt in body.prompt],
        n=body.n,
        stop_strings=body.stop,
        has_logprobs=body.logprobs is not None,
        top_logprobs=body.logprobs or 0,
        prompt_logprobs=body.prompt_logprobs,
        priority=body.priority,
        reply=body.reply_options(),
        skip_special_tokens=body.skip_special_tokens,
        adapter_name=adapter_name,
    )
    check_reply_size(request)
    return request


class _Jobs:
    """Prepares a body's prompts one by one, until they are too large together."""

    def __init__(self, body: CompletionBody, model: ServedModel) -> None:
        self._body = body
        self._model = model
        constraint = body.constraint()
        self._grammar = None if constraint is None else constraint_grammar(constraint)
        self._params = body.sampling()
        self._sampling = self._params.for_workers(model, max(body.logprobs or 0, body.prompt_logprobs or 0))
        self._token_count = 0
        self._detokenized_bytes = 0

    def prepare(self, given: str | list[int]) -> PromptJob:
        body = self._body
        tokens, text = self._tokenize(given)
        self._model.check_prompt(tokens, body.max_tokens, "prompt")
        self._token_count += len(tokens)
        if self._token_count > MAX_PROMPT_TOKENS:
            raise LimitError(f"the prompts together have more than the limit of {MAX_PROMPT_TOKENS} tokens", "prompt")

        max_tokens = self._max_tokens(len(tokens))
        self._params.check_can_end(max_tokens, self._grammar)
        return PromptJob(
            prompt=salted_prompt(tokens, body.cache_salt),
            # Equal prompts get different replies unless there is a seed. The copies share the lists of tokens.
            sampling=self._sampling.model_copy(update={"seed": self._params.new_seed()}),
            max_tokens=max_tokens,
            is_open_ended=body.max_tokens is None,
            grammar=self._grammar,
            echo=self._echo(tokens, text) if body.echo else None,
            score_prompt=body.prompt_logprobs is not None or (body.echo and body.logprobs is not None),
            retention=retention_ranges(body.kv_cache_retention_config, len(tokens)),
        )

    def _tokenize(self, given: str | list[int]) -> tuple[list[int], str | None]:
        """Return a prompt's tokens, and its text if the client sent just that."""
        body = self._body
        if body.truncate_prompt_tokens is None:
            if isinstance(given, str):
                return self._model.encode_prompt(given, body.add_special_tokens, "prompt"), given
            return given, None

        length = truncated_length(body.truncate_prompt_tokens, self._max_tokens(prompt_length=1), self._model)
        if not isinstance(given, str):
            return truncate(given, length), None
        tokens = encode_whole(given, self._model, body.add_special_tokens)
        if len(tokens) <= length:
            return tokens, given
        # Some models write nonsense without their start token.
        has_start_token = body.add_special_tokens and tokens[:1] == self._model.tokenizer.encode("")[:1]
        return truncate(tokens, length, kept_at_start=int(has_start_token)), None

    def _max_tokens(self, prompt_length: int) -> int:
        if self._body.max_tokens is not None:
            return self._body.max_tokens
        return self._params.default_max_tokens(self._model, prompt_length, usual=DEFAULT_COMPLETION_TOKENS)

    def _echo(self, tokens: list[int], text: str | None) -> str:
        if text is not None:
            return text
        self._detokenized_bytes += self._model.text_bytes(tokens)
        if self._detokenized_bytes > MAX_DETOKENIZED_BYTES:
            raise LimitError(f"the prompts' text has more than the limit of {MAX_DETOKENIZED_BYTES} bytes", "echo")
        return self._model.tokenizer.decode_with_special_tokens(tokens)


class CompletionReply(ChoicesReply):
    """A reply whose choices are plain text."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def _whole_content(self, deltas: list[ChoiceDelta]) -> Json:
        return {"text": "".join(delta.text for delta in deltas)}

    def _chunk_content(self, delta: ChoiceDelta, is_first: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, tokens: list[PlacedToken]) -> Json:
        return completion_logprobs(tokens, self._request.top_logprobs, self._tokenizer)

    async def _body(self, choices: list[list[bytes]]) -> list[bytes]:
        """Each choice has its prompt's `prompt_logprobs`."""
        top_count = self._request.prompt_logprobs
        if top_count is not None:
            n = self._request.n
            by_prompt = [await self._prompt_logprobs(index, top_count, copies=n) for index in range(len(choices) // n)]
            choices = [
                with_field(choice, "prompt_logprobs", by_prompt[index // n]) for index, choice in enumerate(choices)
            ]
        return await super()._body(choices)
