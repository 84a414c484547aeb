"""A worker's options. Each field is a command-line flag, and its description is the help."""

import re
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    ByteSize,
    Field,
    Json,
    model_validator,
)

from transom.services.engine.speculation.config import SpeculativeConfig
from transom.services.kvcache.retention import DEFAULT_SHARE
from transom.services.kvstore.settings import (
    DEFAULT_RETENTION_BYTES,
    DEFAULT_TIMEOUT,
    DEFAULT_TTL,
    SecretUrl,
    StoreSettings,
)
from transom.services.kvstore.url import StoreUrl
from transom.services.server.options import Options, Size
from transom.transceiver.sharding import MOST_RANKS, Degrees


def _power_of_two(value: int) -> int:
    if value < 4 or value & (value - 1):
        raise ValueError("must be a power of two, at least 4")
    return value


def _layer_counts(text: str) -> str:
    counts = re.split(r"\s*,\s*|\s+", text.strip()) if text.strip() else []
    if not all(re.fullmatch(r"0*[1-9][0-9]{0,5}", count) for count in counts):
        raise ValueError("must be a number of layers for each stage, none of them 0, such as 20,21,20")
    return ",".join(counts)


class Share(NamedTuple):
    """The place of a worker's first rank among all the ranks that `serve` started on this machine."""

    place: int = 0
    devices: str = ""
    """The device of each of those ranks, with commas in between."""
    board: int | None = None
    """The file descriptor through which those ranks lend each other their idle cores."""


class WorkerOptions(Options):
    device: str = Field("auto", description="cpu, cuda or cuda:N. auto takes a GPU if there is one.")
    backend: Literal["auto", "torch", "cpu", "triton"] = Field(
        "auto", description="The kernels. auto is cpu on a CPU, and triton on a GPU."
    )
    tensor_parallel_size: int = Field(
        1, ge=1, le=MOST_RANKS, description="Tensor-parallel ranks of each worker, each on a GPU of its own."
    )
    pipeline_parallel_size: int = Field(
        1, ge=1, le=MOST_RANKS, description="Stages of each worker, each of which has some of the layers."
    )
    pipeline_layer_partition: Annotated[str, AfterValidator(_layer_counts)] = Field(
        "", description="How many layers each stage has, such as 20,21,20. Default: as even as the model allows."
    )
    context_parallel_size: int = Field(
        1, ge=1, le=MOST_RANKS, description="Ranks that split each sequence's KV by position, on generation workers."
    )
    data_parallel_size: int = Field(
        1, ge=1, le=MOST_RANKS, description="Replicas within each worker, each with its own requests and KV cache."
    )
    enable_expert_parallel: bool = Field(
        False, description="Give each rank whole experts, dealt out across all replicas, instead of a part of each."
    )
    nnodes: int = Field(
        1, ge=1, le=MOST_RANKS, description="Machines over which one worker's ranks are spread. With serve, only 1."
    )
    node_rank: int = Field(0, ge=0, description="This machine's number among them. Number 0 serves the worker's port.")
    master_addr: str = Field("127.0.0.1", description="The address of machine 0, as the others reach it.")
    master_port: int = Field(29501, ge=1, le=65535, description="The port on machine 0 where the ranks meet.")
    headless: bool = Field(False, description="On a machine after the first, answer no probes at --host and --port.")
    threads: int | None = Field(
        None, ge=1, description="CPU threads of each rank. Default: its share of cores, and those of idle workers."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="Type of the weights and the KV that are not quantized. auto is the checkpoint's."
    )
    quantization: Literal["int8", "int4", "fp8"] | None = Field(
        None, description="Round the weights of a 16- or 32-bit checkpoint as they load. A quantized one needs no flag."
    )
    kv_cache_dtype: Literal["auto", "fp8", "int8"] = Field(
        "auto", description="Type of the KV cache, in all its tiers. auto is that of --dtype."
    )
    transfer_dtype: Literal["auto", "fp8", "int8"] = Field(
        "auto", description="Round KV to 8 bits on the link alone, which changes answers slightly. auto does not."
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
    fixed_role: bool = Field(
        False, description="Never change role. A context worker then loads no output head, and nothing else to decode."
    )
    no_cuda_graphs: bool = Field(False, description="Run decode steps eagerly, without CUDA graphs.")
    no_async_scheduling: bool = Field(False, description="Schedule a step only once the one before it has ended.")
    speculative_config: Json[SpeculativeConfig] | None = Field(
        None, description='Speculative decoding, as JSON, such as {"method": "ngram", "num_speculative_tokens": 8}.'
    )
    enable_lora: bool = Field(
        False, description="Set the adapters' slots up at the start, as --lora-modules does. A GPU needs one of them."
    )
    max_lora_rank: int = Field(64, ge=1, le=512, description="The highest rank of an adapter. Slots grow with it.")
    max_num_tokens: int | None = Field(
        None, ge=1, description="Token budget of a step, for chunked prefill. Default: 512 on a CPU, 8192 on a GPU."
    )
    max_batch_size: int | None = Field(
        None, ge=1, description="Most sequences in one step. Default: 64 on a CPU, 256 on a GPU."
    )
    max_concurrent_transfers: int = Field(
        32, ge=1, description="Most requests that hold blocks while they wait for a context worker."
    )
    transfer_all_blocks: bool = Field(False, description="Send out-of-window blocks too, for comparison.")
    transfer_timeout: float = Field(10.0, gt=0, description="Seconds of silence after which a peer is given up.")
    step_timeout: float = Field(
        120.0, gt=0, description="Seconds after which a step counts as hung: /live fails, and several ranks all exit."
    )
    insecure: bool = Field(False, description="Listen beyond loopback without --cluster-token.")
    no_block_reuse: bool = Field(False, description="Turn prefix caching off.")
    swa_scratch_reuse: Literal["auto", "on", "off"] = Field(
        "auto",
        description="In prefill, put KV that leaves a sliding window within the step in a buffer shared by all layers.",
    )
    language_model_only: bool = Field(False, description="Leave the model's vision tower unloaded, and take no images.")
    image_cache_size: Size = Field(
        ByteSize(256 << 20), description="Memory in which each rank keeps the vision tower's latest outputs."
    )
    host_cache_size: Size = Field(ByteSize(0), description="Host memory to which each worker offloads evicted KV.")
    disk_cache_size: Size = Field(ByteSize(0), description="Disk space to which each worker offloads evicted KV.")
    disk_cache_path: Path | None = Field(None, description="The folder of the disk cache. Workers may share it.")
    kv_retention_share: float = Field(
        DEFAULT_SHARE,
        ge=0,
        le=0.9,
        description="How much of the device's, host's and disk's KV cache requests may retain.",
    )
    kv_store: SecretUrl = Field(
        None, description="A store in which workers share KV: redis://HOST:PORT, or a scheme that a plug-in registers."
    )
    kv_store_timeout: float = Field(
        DEFAULT_TIMEOUT, ge=0.01, le=3600, description="Seconds that a lookup or a read in the store may take."
    )
    kv_store_ttl: float = Field(
        DEFAULT_TTL, ge=1, le=1e9, description="Seconds that the store keeps an entry after its last use."
    )
    kv_store_retention_size: Size = Field(
        ByteSize(DEFAULT_RETENTION_BYTES), description="How much of the store the requests of each replica may retain."
    )

    @property
    def degrees(self) -> Degrees:
        return Degrees(
            self.tensor_parallel_size, self.context_parallel_size, self.pipeline_parallel_size, self.data_parallel_size
        )

    @property
    def local_ranks(self) -> int:
        """How many of the worker's ranks are on each of its machines."""
        return self.degrees.ranks // self.nnodes

    @property
    def layer_counts(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"[0-9]+", self.pipeline_layer_partition)))

    @property
    def kv_store_settings(self) -> StoreSettings | None:
        if self.kv_store is None:
            return None
        url = StoreUrl.parse(self.kv_store.get_secret_value())
        return StoreSettings(url, self.kv_store_timeout, self.kv_store_ttl, self.kv_store_retention_size)

    def rank_devices(self) -> str:
        """The device of each of this worker's ranks on this machine, in the form of `Share.devices`."""
        named_gpu = re.fullmatch(r"cuda:([0-9]+)", self.device)
        if named_gpu is None:
            return ",".join([self.device] * self.local_ranks)
        first = int(named_gpu[1])
        return ",".join(f"cuda:{first + rank}" for rank in range(self.local_ranks))

    @model_validator(mode="after")
    def _ranks_agree(self) -> Self:
        stages = len(self.layer_counts)
        if stages and stages != self.pipeline_parallel_size:
            raise ValueError(
                f"--pipeline-layer-partition has {stages} stages, "
                f"and --pipeline-parallel-size is {self.pipeline_parallel_size}"
            )
        if self.node_rank >= self.nnodes:
            raise ValueError(f"--node-rank is {self.node_rank}, but --nnodes is {self.nnodes}, and they count from 0")
        if self.headless and self.node_rank == 0:
            raise ValueError("--headless is for machines whose --node-rank is above 0; machine 0 serves the port")
        return self

    @model_validator(mode="after")
    def _tiers_can_work(self) -> Self:
        if bool(self.disk_cache_size) != bool(self.disk_cache_path):
            raise ValueError("--disk-cache-size and --disk-cache-path need each other")
        if self.no_block_reuse and (self.host_cache_size or self.disk_cache_size):
            raise ValueError("--no-block-reuse leaves nothing for --host-cache-size or --disk-cache-size to keep")
        if self.no_block_reuse and self.kv_store:
            raise ValueError("--no-block-reuse leaves nothing for --kv-store to keep")
        return self
