"""The router's own options."""

import re
import ssl
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, FilePath, ValidationInfo, field_validator, model_validator

from transom.proto.codec import Seconds
from transom.services.router.text.formats import REASONING_PARSERS, TOOL_CALL_PARSERS
from transom.services.server.options import Options, Secret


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
    worker_timeout: float = Field(
        10.0, ge=3, description="Seconds of silence after which the router gives up on a worker."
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


def _check_certificate(chain: Path, key: Path | None) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password="")
    except OSError as error:
        raise ValueError(
            f"--ssl-certfile and --ssl-keyfile must be a PEM certificate and its unencrypted key: {error}"
        ) from None
