"""How the ranks of a worker find each other, through torch.distributed."""

import os
from pathlib import Path
from typing import NamedTuple

import torch
from torch import distributed
from torch._C._distributed_c10d import FileStore, Store, TCPStore

from transom import TransomError
from transom.services.models.mesh import COLLECTIVE_TIMEOUT, Mesh
from transom.transceiver.sharding import Degrees


class StoreAddress(NamedTuple):
    """Where rank 0 keeps torch's store for ranks on several machines."""

    host: str
    port: int
    listener: int | None
    """On rank 0's machine, the descriptor of a socket that listens there. torch's own would take every interface."""


class Rendezvous(NamedTuple):
    """What a rank knows of its worker before it has met the others. A single rank meets nobody."""

    rank: int = 0
    degrees: Degrees = Degrees()
    store: Path | StoreAddress | None = None
    """On one machine it is a file."""

    def join(self, device: torch.device) -> Mesh:
        """Set up the process groups, and wait for the other ranks."""
        if self.store is None:
            return Mesh.of(self.degrees, self.rank)
        # On several machines, ranks/network.py has set these.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        store = self._open(self.store)
        self._check_same_device_type(store, device)
        on_gpu = device.type == "cuda"
        distributed.init_process_group(
            # Replicas also exchange CPU tensors, for which the host need not wait for its GPU.
            "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
            timeout=COLLECTIVE_TIMEOUT,
            world_size=self.degrees.ranks,
            rank=self.rank,
            store=store,
            device_id=device if on_gpu else None,
        )
        return Mesh.of(self.degrees, self.rank, is_joined=True)

    def _open(self, place: Path | StoreAddress) -> Store:
        if isinstance(place, Path):
            store = FileStore(str(place), self.degrees.ranks)
            store.set_timeout(COLLECTIVE_TIMEOUT)
            return store
        return TCPStore(
            place.host,
            place.port,
            is_master=self.rank == 0,
            timeout=COLLECTIVE_TIMEOUT,
            master_listen_fd=place.listener if self.rank == 0 else None,
        )

    def _check_same_device_type(self, store: Store, device: torch.device) -> None:
        """With --device auto, a machine whose GPUs are missing would wait for ever on another backend."""
        if self.rank == 0:
            store.set("device", device.type)
        first_type = store.get("device").decode()
        if device.type != first_type:
            raise TransomError(f"rank {self.rank} runs on {device.type}, and rank 0 on {first_type}")
