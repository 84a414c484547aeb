"""How the ranks of a worker find each other, through torch.distributed."""

import os
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
from torch import distributed

from transom.services.models.mesh import Mesh
from transom.transceiver.sharding import Degrees

# A dead rank is noticed by its pipe and a hung one by --step-timeout. This only has to outlast the slowest load.
_COLLECTIVE_TIMEOUT = timedelta(days=1)


class Rendezvous(NamedTuple):
    """What a rank knows of its worker before it has met the others. A single rank meets nobody."""

    rank: int = 0
    degrees: Degrees = Degrees()
    file: Path | None = None

    def join(self, device: torch.device) -> Mesh:
        """Set up the process groups, and wait for the other ranks."""
        if self.file is None:
            return Mesh.of(self.degrees, self.rank)
        # All ranks are on one machine, so nothing needs to listen on the network.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        on_gpu = device.type == "cuda"
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            self.file.as_uri(),
            _COLLECTIVE_TIMEOUT,
            world_size=self.degrees.ranks,
            rank=self.rank,
            device_id=device if on_gpu else None,
        )
        return Mesh.of(self.degrees, self.rank, is_joined=True)
