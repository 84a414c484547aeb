"""What each of a worker's ranks is to load, and where."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from transom.proto.workers import RoleName
from transom.services.engine.execution.rendezvous import Rendezvous
from transom.services.engine.options import Share, WorkerOptions
from transom.services.engine.speculation.config import SpeculativeConfig
from transom.services.engine.startup import devices, sizing
from transom.services.engine.startup.fixed_role import makes_only_kv, why_role_is_fixed
from transom.services.engine.startup.parallelism import check_parallelism
from transom.services.engine.startup.speculation.finding import FoundDrafter, check_speculation, find_drafter
from transom.services.models.layers.taps import Taps
from transom.services.models.loading.checkpoint import Checkpoint
from transom.services.models.ranks import Ranks
from transom.services.models.spec import ModelSpec


class Task(NamedTuple):
    """What each of a worker's ranks is to load."""

    role: RoleName
    """The one that it starts in."""
    checkpoint: Checkpoint
    """Found once, so that all ranks load the same revision."""
    options: WorkerOptions
    max_model_len: int | None = None
    """None for as many tokens as the model and the KV cache allow."""
    share: Share = Share()
    """Empty for a worker that was started on its own."""
    loopback_only: bool = True
    """Whether the link stays off the network."""
    secret: bytes = b""
    """What the link's peers must know."""
    max_loras: int = 8
    drafter: FoundDrafter | None = None
    """Set by `checked`, if the options name one that has weights."""
    why_role_is_fixed: str = ""
    """Set by `checked`, if the worker cannot take the other role."""

    def checked(self, spec: ModelSpec) -> "Task":
        """Refuse a layout that cannot work, and find the drafter. As with the checkpoint, that is done only once."""
        check_parallelism(spec, self.options, self.role)
        if self.role == "generation":
            check_speculation(spec, self.options)
        drafter = self.drafter or find_drafter(spec, self.checkpoint.folder, self.options)
        return self._replace(drafter=drafter, why_role_is_fixed=why_role_is_fixed(spec, self.options, self.role))

    @property
    def kv_only(self) -> bool:
        return makes_only_kv(self.role, self.why_role_is_fixed)

    @property
    def speculative_config(self) -> SpeculativeConfig | None:
        """Prompt lookup keeps no KV, so a worker that only makes KV has nothing to do for it."""
        config = self.options.speculative_config
        return config if config is not None and (config.has_model or not self.kv_only) else None

    @property
    def taps(self) -> Taps | None:
        """What the model keeps of each pass for a head."""
        return self.drafter.spec.taps if self.drafter else None

    @property
    def may_draw(self) -> bool:
        """The workers of `transom serve` share a terminal, so only the first has a progress bar."""
        return self.share.place == 0


@dataclass(frozen=True)
class Placement:
    """Where and how one rank runs, with every `auto` of the options resolved."""

    device: torch.device
    dtype: torch.dtype
    backend_name: str
    share: Share

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"


def place(task: Task, spec: ModelSpec, rendezvous: Rendezvous) -> Placement:
    options = task.options
    on_machine = Ranks(rendezvous.rank % options.local_ranks, options.local_ranks)
    share = task.share if task.share.devices else Share(0, options.rank_devices())
    device = devices.choose_device(options.device, share, on_machine)
    dtype: torch.dtype = getattr(torch, sizing.dtype_name(spec, options))
    backend_name = devices.choose_backend(options.backend, device, dtype, spec.caches)
    return Placement(device, dtype, backend_name, share)
