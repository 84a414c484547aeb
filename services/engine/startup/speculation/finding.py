"""Finds the drafter that `--speculative-config` names, without weights. Workers and `transom plan` both use this."""

from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from transom import TransomError
from transom.proto.workers import DrafterInfo
from transom.services.engine.options import WorkerOptions
from transom.services.models.drafters.config import read_drafter
from transom.services.models.drafters.spec import DrafterSpec
from transom.services.models.loading.checkpoint import Checkpoint, find_checkpoint
from transom.services.models.spec import ModelSpec


class FoundDrafter(NamedTuple):
    spec: DrafterSpec
    checkpoint: Checkpoint | None
    """None if its weights are in the target's files."""

    def beside(self, target: ModelSpec) -> ModelSpec:
        """The target, as a worker lays out its cache."""
        return replace(target, draft_caches=self.spec.caches)

    def info(self, fingerprint: str, quantization: str | None) -> DrafterInfo:
        """Given the fingerprint of the files that have its weights."""
        weights = self.spec.model.weights_identity(fingerprint, self.spec.rounding(quantization))
        digest = sha256(f"{self.spec.identity()} {weights}".encode()).hexdigest()[:32]
        return DrafterInfo(identity=f"{self.spec.method} {digest}", looks_ahead=self.spec.looks_ahead)

    def describe(self) -> str:
        if self.checkpoint is None:
            return "the checkpoint's multi-token prediction"
        kind = "EAGLE-3 head" if self.spec.method == "eagle3" else "draft model"
        return f"the {kind} {self.checkpoint.name}"


def can_verify_drafts(target: ModelSpec, options: WorkerOptions) -> bool:
    """Only the last stage learns in time which drafts a state has to take in."""
    has_state = any(cache is not None and not cache.can_rewind for cache in target.caches)
    return options.speculative_config is None or options.pipeline_parallel_size == 1 or not has_state


def check_speculation(target: ModelSpec, options: WorkerOptions) -> None:
    """Of a generation worker."""
    if not can_verify_drafts(target, options):
        raise TransomError(
            "with recurrent layers, --speculative-config does not work on a generation worker that has "
            "--pipeline-parallel-size above 1; use --tensor-parallel-size, or give stages to the context workers alone"
        )


def find_drafter(
    target: ModelSpec, target_folder: Path, options: WorkerOptions, by_type_alone: bool = False
) -> FoundDrafter | None:
    """None unless the options name a drafter that has weights. One that cannot work with them is refused."""
    config = options.speculative_config
    if config is None or config.method == "ngram":
        return None
    checkpoint = _find_checkpoint(config.model, config.revision) if config.model else None
    folder = None if checkpoint is None else checkpoint.folder
    spec = read_drafter(config.method, target, target_folder, folder, by_type_alone)
    _check_ranks(spec, options)
    return FoundDrafter(spec, checkpoint)


def _find_checkpoint(model: str, revision: str | None) -> Checkpoint:
    if revision is not None and Path(model).expanduser().is_dir():
        raise TransomError(f"the revision in --speculative-config is for models on the hub, and {model} is a folder")
    try:
        return find_checkpoint(model, revision)
    except TransomError as error:
        raise TransomError(f"cannot find the model of --speculative-config: {error}") from None


def _check_ranks(spec: DrafterSpec, options: WorkerOptions) -> None:
    """A drafter is split among the same ranks as its target."""
    if fault := spec.tensor_fault(options.tensor_parallel_size):
        raise TransomError(fault)
    ranks = options.degrees.stage_ranks
    fewest_experts = min((moe.experts for moe in spec.model.decoder.moes), default=ranks)
    if options.enable_expert_parallel and fewest_experts < ranks:
        raise TransomError(
            f"--enable-expert-parallel cannot deal the drafter's {fewest_experts} experts to {ranks} ranks"
        )
