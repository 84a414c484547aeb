"""Why a generation worker must reject a request. The router checks too, but a worker's limits are its own."""

from transom import TransomError
from transom.proto.generate import Failure, GenerateRequest
from transom.proto.prompt import Prompt
from transom.proto.tokens import token_buffer, token_outside
from transom.services.engine.engine import EngineConfig
from transom.services.engine.scheduling.adapter_slots import AdapterSlots
from transom.services.engine.tiles import tiles_fault
from transom.services.models.adapters.adapter import Adapter


class RejectedError(TransomError):
    """The request can never be served by this worker."""

    def failure(self) -> Failure:
        return Failure(reason=str(self), is_requests_fault=True)


class LacksAdapterError(RejectedError):
    """Another worker may have the request's adapter, or this one later."""

    def failure(self) -> Failure:
        return Failure(reason=str(self), lacks_adapter=True)


def find_adapter(request: GenerateRequest, adapters: AdapterSlots) -> Adapter | None:
    """Return the adapter that the request asks for, if it does. Raises RejectedError."""
    if not request.adapter:
        return None
    adapter = adapters.find(request.adapter)
    if adapter is None:
        raise LacksAdapterError(f"this worker has no adapter with the digest {request.adapter.hex()}")
    if request.tiles and adapter.changes_towers:
        raise RejectedError("the adapter also changes the vision tower, which is not supported, so it takes no images")
    return adapter


def check_request(request: GenerateRequest, config: EngineConfig) -> None:
    """Raise RejectedError unless the request may be submitted."""
    if not request.prompt:
        raise RejectedError("the prompt is empty")
    if request.generated and request.generated_length >= request.max_tokens:
        raise RejectedError("max_tokens have already been generated")
    if request.needed_length > config.info.max_model_len:
        raise RejectedError(
            f"{request.prompt_length} prompt tokens and max_tokens of {request.max_tokens} exceed "
            f"this worker's limit of {config.info.max_model_len} tokens"
        )

    unknown_token = _first_unknown_token(request, config.vocab_size)
    if unknown_token is not None:
        raise RejectedError(f"token id {unknown_token} is outside the vocabulary of {config.vocab_size}")
    if request.tiles:
        fault = tiles_fault(Prompt(token_buffer(request.prompt)[:-1], tiles=request.tiles), config.images)
        if fault:
            raise RejectedError(fault)
    sampling = request.sampling
    if sampling.min_tokens and len(set(sampling.stop_tokens)) == config.vocab_size:
        raise RejectedError("min_tokens cannot be reached, since stop_token_ids has every token")


def _first_unknown_token(request: GenerateRequest, vocab_size: int) -> int | None:
    biased_tokens = [token for token, _ in request.sampling.logit_bias]
    for token in (*request.sampling.stop_tokens, *biased_tokens):
        if not 0 <= token < vocab_size:
            return token
    return token_outside(request.prompt_so_far().tokens, vocab_size)
