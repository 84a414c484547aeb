"""The options of the servers. Each field is a command-line flag, and its description is the help."""

import re
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from transom.transceiver.slices import MOST_RANKS


def _power_of_two(value: int) -> int:
    if value < 4 or value & (value - 1):
        raise ValueError("must be a power of two, at least 4")
    return value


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


class Share(NamedTuple):
    """The place of a worker's first rank among all the ranks that `serve` started on this machine."""

    place: int = 0
    devices: str = ""
    """The device of each of those ranks, with commas in between."""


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


class WorkerOptions(Options):
    device: str = Field("auto", description="cpu, cuda or cuda:N. auto takes a GPU if there is one.")
    backend: Literal["auto", "torch", "cpu", "triton"] = Field(
        "auto", description="The kernels. auto is cpu on a CPU, and triton on a GPU."
    )
    tensor_parallel_size: int = Field(
        1, ge=1, le=MOST_RANKS, description="Ranks that share a worker's weights and KV, each on a GPU of its own."
    )
    threads: int | None = Field(None, ge=1, description="CPU threads of each rank. Default: its share of cores.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="Type of the weights and the KV cache. auto is the checkpoint's."
    )
    tokens_per_block: Annotated[int, AfterValidator(_power_of_two)] = Field(
        32, description="Tokens in a KV block: a power of two, at least 4."
    )
    kv_cache_size: Size | None = Field(
        None, description="Size of each rank's KV cache. Default: 2GiB on a CPU, and the memory left on a GPU."
    )
    gpu_memory_fraction: float = Field(
        0.9, gt=0, le=1, description="How much of a GPU its workers fill, unless --kv-cache-size is given."
    )
    no_cuda_graphs: bool = Field(False, description="Launch the kernels of each decode step one by one.")
    max_num_tokens: int | None = Field(
        None, ge=1, description="Most tokens in one step. Default: 512 on a CPU, 8192 on a GPU."
    )
    max_batch_size: int | None = Field(
        None, ge=1, description="Most sequences in one step. Default: 64 on a CPU, 256 on a GPU."
    )
    max_concurrent_transfers: int = Field(
        32, ge=1, description="Most requests that hold blocks while they wait for a context worker."
    )
    transfer_all_blocks: bool = Field(False, description="Send out-of-window blocks too, for comparison.")
    transfer_timeout: float = Field(10.0, gt=0, description="Seconds of silence after which a peer is given up.")
    step_timeout: float = Field(120.0, gt=0, description="Seconds after which a step counts as hung, and /live fails.")
    insecure: bool = Field(False, description="Listen beyond loopback without --cluster-token.")
    no_block_reuse: bool = Field(False, description="Keep no KV for later requests.")
    swa_scratch_reuse: Literal["auto", "on", "off"] = Field(
        "auto", description="Let all layers share one buffer for a step's out-of-window KV. auto: where it can help."
    )
    host_cache_size: Size = Field(ByteSize(0), description="Host memory, for each worker, for evicted blocks.")
    disk_cache_size: Size = Field(ByteSize(0), description="Disk space, for each worker, for evicted blocks.")
    disk_cache_path: Path | None = Field(None, description="The folder of the disk cache. Workers may share it.")

    def rank_devices(self) -> str:
        """As in Share."""
        ranks, named = range(self.tensor_parallel_size), re.fullmatch(r"cuda:([0-9]+)", self.device)
        return ",".join(f"cuda:{int(named[1]) + rank}" if named else self.device for rank in ranks)

    @model_validator(mode="after")
    def _tiers_can_work(self) -> Self:
        if bool(self.disk_cache_size) != bool(self.disk_cache_path):
            raise ValueError("--disk-cache-size and --disk-cache-path need each other")
        if self.no_block_reuse and (self.host_cache_size or self.disk_cache_size):
            raise ValueError("--no-block-reuse leaves nothing for --host-cache-size or --disk-cache-size to keep")
        return self
