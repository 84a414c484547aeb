"""What the steps of a worker that speculates are taken to cost."""

from transom.services.engine.options import WorkerOptions
from transom.services.engine.speculation.policy import StepCosts
from transom.services.engine.speculation.speculator import Speculation
from transom.services.engine.startup import sizing
from transom.services.engine.startup.speculation.finding import FoundDrafter
from transom.services.kvcache.layout import Layout
from transom.services.models.drafters.sizes import relative_cost
from transom.services.models.spec import ModelSpec
from transom.services.models.weight_sizes import parameter_count

# How many rows take as long to compute as the weights take to read, for each byte of the model's dtype.
_ROWS_PER_WEIGHT_BYTE_ON_CPU = 2.5
_ROWS_PER_WEIGHT_BYTE_ON_GPU = 100
# However small the model, a step takes about as long as reading this much, and each row adds a little to that.
_STEP_BYTES_ON_CPU = 32 << 20
_STEP_BYTES_ON_GPU = 1 << 30
_ROWS_SHARE_OF_OVERHEAD = 1 / 64
# It runs all but its output head for every token, so its first draft is nearly paid for.
_UPKEEP_OF_A_DRAFT_MODEL = 0.8


def speculation_for(
    spec: ModelSpec, options: WorkerOptions, layout: Layout, on_gpu: bool, drafter: FoundDrafter | None
) -> Speculation:
    assert options.speculative_config is not None
    # A decode step is bound by memory, so its time goes by the bytes that a rank reads.
    matrices = spec.decoder.matrices(ranks=1)
    routed_parameters = sum(each.copies * each.outputs * each.inputs for each in matrices if each.is_routed)
    routed_share = routed_parameters / parameter_count(spec)
    weight_bytes = sizing.weight_bytes(spec, options)
    expert_bytes = weight_bytes * routed_share
    dense_bytes = weight_bytes - expert_bytes
    expert_chance = max((moe.top_k / moe.experts for moe in spec.decoder.moes), default=0.0)
    block_pages = sum(group.pages_per_block for group in layout.groups if group.spec.keeps_all)

    overhead_bytes = _STEP_BYTES_ON_GPU if on_gpu else _STEP_BYTES_ON_CPU
    step_bytes = dense_bytes + overhead_bytes
    active_bytes = dense_bytes + expert_bytes * expert_chance
    item_bytes = sizing.item_bytes(spec, options)
    rows_per_read = item_bytes * (_ROWS_PER_WEIGHT_BYTE_ON_GPU if on_gpu else _ROWS_PER_WEIGHT_BYTE_ON_CPU)
    draft_share = relative_cost(drafter.spec, item_bytes, options.quantization) if drafter else 0.0
    costs = StepCosts(
        row=(active_bytes / rows_per_read + overhead_bytes * _ROWS_SHARE_OF_OVERHEAD) / step_bytes,
        cached_token=block_pages * layout.page_bytes / layout.tokens_per_block / step_bytes,
        draft=active_bytes * draft_share / step_bytes,
        upkeep=_UPKEEP_OF_A_DRAFT_MODEL if options.speculative_config.method == "draft_model" else 0.0,
        experts=expert_bytes / step_bytes,
        expert_chance=expert_chance,
    )
    return Speculation(options.speculative_config, costs)
