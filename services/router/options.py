"""The router's own options."""

import json
import re
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, FilePath, ValidationInfo, field_validator, model_validator
from yarl import URL

from transom.proto.codec import Seconds
from transom.proto.images import MAX_TILES
from transom.services.router.images.limits import (
    DEFAULT_MAX_IMAGES,
    DEFAULT_MAX_PIXELS,
    HIGHEST_MAX_PIXELS,
    ImageLimits,
)
from transom.services.router.text.formats import REASONING_PARSERS, TOOL_CALL_PARSERS
from transom.services.server.options import Options, Secret, Size


class RouterOptions(Options):
    """Each field is a flag of `transom router` and `transom serve`, and its description is the flag's help."""

    api_server_count: int = Field(
        1, ge=1, le=128, description="Processes that serve the port. They share metrics, limits and routing state."
    )
    routing: Literal["cache", "least-load", "round-robin"] = Field(
        "cache", description="How workers are chosen. cache weighs what each has cached against its load."
    )
    max_local_prefill_length: int | Literal["auto"] = Field(
        "auto",
        description="Prompts with up to this many uncached tokens skip the context worker; 0 always asks one. "
        "auto decides from measured costs and queues.",
    )
    peer_reads: Literal["auto", "always", "never"] = Field(
        "auto",
        description="Whether a worker reads a prompt's prefix from another's cache rather than compute it. "
        "auto decides from the measured speeds of the link and of prefill.",
    )
    balance_roles: bool = Field(
        False, description="Change workers' roles as the load shifts between prompts and replies."
    )
    balance_itl: float | None = Field(
        None, gt=0, le=3600, description="For --balance-roles: the seconds of a decode step at which a worker is full."
    )
    worker_timeout: float = Field(
        10.0, ge=3, description="Seconds of silence after which the router gives up on a worker."
    )
    no_migration: bool = Field(
        False, description="Never move a running stream with its KV. A draining worker then finishes its streams."
    )
    max_queued_requests: int = Field(
        1024, ge=1, description="Most requests that wait for their first token. Further ones get a 429."
    )
    sse_keep_alive: Seconds = Field(
        15.0, description="Seconds of silence after which a stream gets a comment line. 0 sends none."
    )
    api_key: tuple[Secret, ...] = Field((), description="A key that clients must send. Can be repeated.")
    chat_template: FilePath | None = Field(None, description="A Jinja file to use instead of the model's template.")
    reasoning_parser: str = Field(
        "auto",
        description="How the model marks its thoughts. auto goes by the chat template, and none leaves them in the "
        f"content. One of {', '.join(REASONING_PARSERS)}.",
    )
    tool_call_parser: str = Field(
        "auto",
        description="How the model writes tool calls. auto goes by the chat template. "
        f"One of {', '.join(TOOL_CALL_PARSERS)}.",
    )
    generation_config: Literal["auto", "none"] = Field(
        "none", description="auto takes the defaults for sampling from the model's generation_config.json."
    )
    allowed_media_domains: tuple[str, ...] = Field(
        (), description="A host from which images may be fetched. Without any, only data: URLs work. Can be repeated."
    )
    image_fetch_timeout: float = Field(10.0, gt=0, le=3600, description="Seconds to fetch all images of a request.")
    limit_mm_per_prompt: str = Field(
        f'{{"image": {DEFAULT_MAX_IMAGES}}}', description="Most images in a request, as JSON. 0 serves text alone."
    )
    max_image_pixels: int = Field(
        DEFAULT_MAX_PIXELS, ge=1, le=HIGHEST_MAX_PIXELS, description="Most pixels of an image, before it is resized."
    )
    max_image_memory: Size = Field(
        "1GiB",
        ge=1,
        validate_default=True,
        description="For the resized images of running requests, in each API server. Further images wait.",
    )
    mm_processor_kwargs: str = Field(
        "{}", description='Settings of the image processor, as JSON, such as {"size": {"longest_edge": 1024}}.'
    )
    allowed_origins: tuple[str, ...] = Field(
        (), description="Origins whose web pages may call the API, separated by commas, or *. Can be repeated."
    )
    ssl_certfile: FilePath | None = Field(None, description="Serve HTTPS with this PEM certificate chain.")
    ssl_keyfile: FilePath | None = Field(None, description="Its private key, unless the chain's file has it.")

    @field_validator("max_local_prefill_length", mode="before")
    @classmethod
    def _count_or_auto(cls, value: Any) -> Any:
        if not re.fullmatch(r"auto|[0-9]{1,9}", str(value)):
            raise ValueError("must be auto or a number of tokens")
        return value

    @field_validator("reasoning_parser", "tool_call_parser")
    @classmethod
    def _is_a_known_parser(cls, name: str, info: ValidationInfo) -> str:
        known = REASONING_PARSERS if info.field_name == "reasoning_parser" else TOOL_CALL_PARSERS
        if name not in known:
            raise ValueError(f"must be one of {', '.join(known)}")
        return name

    @field_validator("allowed_media_domains")
    @classmethod
    def _as_urls_have_them(cls, lists: tuple[str, ...]) -> tuple[str, ...]:
        given = [host.strip() for comma_separated in lists for host in comma_separated.split(",")]
        with suppress(ValueError):
            hosts = tuple(map(_normalize_host, given))
            if all(re.fullmatch(r"[a-z0-9_.:-]+", host) for host in hosts):
                return hosts
        raise ValueError("each must be a host such as images.example.com, without a scheme, a port or a *")

    @field_validator("limit_mm_per_prompt")
    @classmethod
    def _limits_images(cls, text: str) -> str:
        _read_image_count(text)
        return text

    @field_validator("mm_processor_kwargs")
    @classmethod
    def _is_an_object(cls, text: str) -> str:
        _read_object(text, example='{"do_image_splitting": false}')
        return text

    @field_validator("allowed_origins")
    @classmethod
    def _as_browsers_send_them(cls, lists: tuple[str, ...]) -> tuple[str, ...]:
        given = [origin for comma_separated in lists for origin in comma_separated.split(",")]
        origins = tuple(origin.strip().rstrip("/").lower() for origin in given)
        if not all(re.fullmatch(r"\*|[a-z-]+://[^/*\s]+", origin) for origin in origins):
            raise ValueError("each must be * or like https://chat.example.com")
        return origins

    @model_validator(mode="after")
    def _certificate_loads(self) -> Self:
        if self.ssl_certfile is not None:
            _check_certificate(self.ssl_certfile, self.ssl_keyfile)
        elif self.ssl_keyfile is not None:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        return self

    @model_validator(mode="after")
    def _itl_is_for_balancing(self) -> Self:
        if self.balance_itl is not None and not self.balance_roles:
            raise ValueError("--balance-itl needs --balance-roles")
        return self

    @property
    def image_limits(self) -> ImageLimits:
        return ImageLimits(_read_image_count(self.limit_mm_per_prompt), self.max_image_pixels)

    @property
    def image_processor_settings(self) -> dict[str, Any]:
        return dict(json.loads(self.mm_processor_kwargs))


def _normalize_host(host: str) -> str:
    """Spell a name or an address as it is in an encoded URL. Raises ValueError."""
    return (URL.build(scheme="http", host=host.strip("[]")).raw_host or "").removesuffix(".")


def _read_object(text: str, example: str) -> dict[str, Any]:
    with suppress(ValueError):
        value = json.loads(text)
        if isinstance(value, dict):
            return value
    raise ValueError(f"must be a JSON object such as {example}")


def _read_image_count(text: str) -> int:
    counts = _read_object(text, example='{"image": 4}')
    count = counts.pop("image", DEFAULT_MAX_IMAGES)
    # Scripts for vLLM turn video and audio off with a 0.
    if type(count) is not int or not 0 <= count <= MAX_TILES or any(counts.values()):
        raise ValueError(f'must be like {{"image": 4}}, with at most {MAX_TILES} images and no other media')
    return count


def _check_certificate(chain: Path, key: Path | None) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password="")
    except OSError as error:
        raise ValueError(
            f"--ssl-certfile and --ssl-keyfile must be a PEM certificate and its unencrypted key: {error}"
        ) from None
