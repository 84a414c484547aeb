"""What a worker's machines must have in common. Each has its own command line and its own copy of the model."""

import json
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

from transom import TransomError, __version__
from transom.services.engine.ranks.watch import Watch
from transom.services.engine.ranks.wires import Processes
from transom.services.engine.startup.task import Task
from transom.services.models.loading.checkpoint import read_json
from transom.services.models.loading.files.fingerprint import Fingerprinter
from transom.services.models.spec import ModelSpec
from transom.services.server.options import ServerOptions

_OWN_OPTIONS = {
    *("node_rank", "master_addr", "master_port", "headless", "insecure"),
    *("device", "threads", "disk_cache_path"),
}
_SHARED_SERVER_OPTIONS = {"max_model_len", "max_loras", "drain_timeout"}
# They tell where and with what a config was saved.
_IDLE_CONFIG_KEYS = ("_name_or_path", "transformers_version")


def shared_settings(task: Task, server: ServerOptions, spec: ModelSpec) -> dict[str, str]:
    """All that can be compared before the weights are read, under names that a user knows."""
    options = task.options.model_dump(exclude=_OWN_OPTIONS) | server.model_dump(include=_SHARED_SERVER_OPTIONS)
    flags = {f"--{name.replace('_', '-')}": str(value) for name, value in options.items() if value not in (None, "")}
    model = {f"model's {field}": value for field, value in spec.identity().items()}
    if task.drafter is not None:
        model["drafter's config"] = sha256(task.drafter.spec.identity().encode()).hexdigest()[:16]
    config = read_json(task.checkpoint.folder / "config.json")
    in_effect = {key: value for key, value in config.items() if key not in _IDLE_CONFIG_KEYS}
    # The identity leaves out what changes only the logits.
    config_digest = sha256(json.dumps(in_effect, sort_keys=True).encode()).hexdigest()[:16]
    releases = {"release of Transom": __version__, "release of torch": version("torch")}
    return releases | {"role": task.role} | flags | model | {"digest of config.json": config_digest}


class SharedFingerprinter(Fingerprinter):
    """Every rank has one. Only those of the machines' heads read the files, and all get the same result."""

    def __init__(self, rank: int, processes: Processes, watch: Watch) -> None:
        super().__init__()
        self._processes = processes
        self._watch = watch
        self._machine = processes.machine_of(rank)
        self._is_head = rank == processes.head_of(self._machine)

    def start(self, paths: list[Path]) -> None:
        if self._is_head:
            super().start(paths)

    def result(self) -> str:
        # A head checks that its files have not changed, so all ranks must have read them by then.
        self._watch.say("loaded")
        self._watch.hear("loaded", self._processes.degrees.ranks)
        if self._is_head:
            self._watch.say("weights", super().result())
        fingerprints = self._watch.hear("weights", self._processes.machines)
        own, first = fingerprints[self._machine], fingerprints[0]
        # No replica serves until every rank has passed this.
        if own != first:
            raise TransomError(f"the weights differ from machine 0's: their fingerprint is {own}, not {first}")
        return own
