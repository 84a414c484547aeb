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


def _fit_for_a_header(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("must be printable ASCII without spaces, and not empty")
    return key


def _whole_size(size: object, parse: ValidatorFunctionWrapHandler) -> object:
    # pydantic reads a size from the start of any text, so it would take 2,5GB for 2 bytes.
    if isinstance(size, str) and not re.fullmatch(r"(?i)\s*[0-9]*\.?[0-9]+\s*([kmgt]i?)?b?\s*", size):
        raise ValueError("must be a size such as 2GiB, 2GB or 512MiB")
    # Kubernetes writes 2Gi.
    return parse(re.sub(r"(?i)([kmgt]i?)$", r"\1B", size.strip()) if isinstance(size, str) else size)


Size = Annotated[ByteSize, WrapValidator(_whole_size)]
Secret = Annotated[SecretStr, AfterValidator(_fit_for_a_header)]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ServerOptions(Options):
    host: str = Field("127.0.0.1", description="Address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on; 0 takes a free one.")
    served_model_name: str | None = Field(None, description="The model's name in the API. Default: MODEL.")
    max_model_len: int | None = Field(
        None, ge=2, description="Most tokens in a prompt plus its reply. Default: the model's, or what fits."
    )
    revision: str | None = Field(None, description="Branch, tag or commit of a model on the hub.")
    cluster_token: Secret | None = Field(None, description="A secret that routers and workers must all have.")
    cluster_token_file: Path | None = Field(None, description="A file that holds it, and is made if it is missing.")
    log_format: Literal["text", "json"] = Field("text", description="The form of log lines.")
    log_level: Literal["info", "warning", "error"] = Field("info", description="info has a line for each request.")
    drain_timeout: float = Field(30.0, ge=0, description="Seconds that open requests get to finish after SIGTERM.")
