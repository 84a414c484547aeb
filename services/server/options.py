"""The options that every server has. Each field is a command-line flag, and its description is the help."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from transom.services.server.lora_modules import LoraModules


def _check_fits_a_header(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("must be printable ASCII without spaces, and not empty")
    return key


def _parse_size(size: object, parse: ValidatorFunctionWrapHandler) -> object:
    if not isinstance(size, str):
        return parse(size)
    # pydantic reads a size from the start of any text, so it would take 2,5GB for 2 bytes.
    if not re.fullmatch(r"(?i)\s*[0-9]*\.?[0-9]+\s*([kmgt]i?)?b?\s*", size):
        raise ValueError("must be a size such as 2GiB, 2GB or 512MiB")
    # Kubernetes writes 2Gi, and pydantic needs 2GiB.
    with_full_unit = re.sub(r"(?i)([kmgt]i?)$", r"\1B", size.strip())
    return parse(with_full_unit)


Size = Annotated[ByteSize, WrapValidator(_parse_size)]
"""A number of bytes, which may be written as 2GiB, 2Gi or 2GB."""

Secret = Annotated[SecretStr, AfterValidator(_check_fits_a_header)]
"""A key that travels as a bearer token, and is never printed."""


class Options(BaseModel):
    """The base of each set of options. `cli/flags.py` makes a flag, a variable and a config key of each field."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ServerOptions(Options):
    """The options that the router and both kinds of worker take."""

    host: str = Field("127.0.0.1", description="Address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on; 0 takes a free one.")
    served_model_name: str | None = Field(None, description="The model's name in the API. Default: MODEL.")
    max_model_len: int | None = Field(
        None,
        ge=2,
        description="Maximum context length, prompt plus output. Default: the model's, or what fits in the KV cache.",
    )
    revision: str | None = Field(None, description="Branch, tag or commit of a model on the Hugging Face Hub.")
    lora_modules: LoraModules = Field((), description="A LoRA adapter to serve, as NAME=PATH. Can be repeated.")
    max_loras: int = Field(
        8, ge=1, le=256, description="Adapters that a worker has on its device at once. Others are paged in."
    )
    cluster_token: Secret | None = Field(
        None, description="A shared secret for auth between routers and workers. All of them need the same one."
    )
    cluster_token_file: Path | None = Field(
        None, description="Read the cluster token from this file. If it is missing, it is created with a random token."
    )
    log_format: Literal["text", "json"] = Field("text", description="Write each log line as text or as a JSON object.")
    log_level: Literal["info", "warning", "error"] = Field(
        "info", description="The lowest level that is logged. info logs a line for each request."
    )
    drain_timeout: float = Field(30.0, ge=0, description="Seconds that requests in flight get to finish after SIGTERM.")
    request_read_timeout: float = Field(
        30.0, gt=0, le=86_400, description="Seconds that a client gets to send a request's headers and body."
    )
