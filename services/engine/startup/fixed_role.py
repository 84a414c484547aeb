"""Whether a worker can take the other role, from its options and the model's config alone."""

from transom.proto.workers import RoleName
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup.speculation.finding import can_verify_drafts
from transom.services.models.spec import ModelSpec


def why_role_is_fixed(spec: ModelSpec, options: WorkerOptions, role: RoleName) -> str:
    """Empty if it can change."""
    if options.fixed_role:
        return "it has --fixed-role"
    if options.context_parallel_size > 1:
        return "it has --context-parallel-size above 1, which is for generation workers"
    if role == "context" and not can_verify_drafts(spec, options):
        return "with recurrent layers, it cannot decode with --speculative-config and --pipeline-parallel-size above 1"
    return ""


def makes_only_kv(role: RoleName, why_fixed: str) -> bool:
    """A worker that will never sample needs no output head, nor anything after the last write to the cache."""
    return role == "context" and bool(why_fixed)
