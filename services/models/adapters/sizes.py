"""How many bytes a rank's adapter slots take, from the config alone."""

from transom.services.models.adapters.targets import adaptable_matrices
from transom.services.models.layers.specs import DecoderSpec, MlaSpec
from transom.services.models.weight_sizes import Division


def slot_width(spec: DecoderSpec, division: Division, rank: int) -> int:
    """The columns of all As and the rows of all Bs on one of a worker's ranks. A slot has --max-lora-rank of each."""
    stage = division.stages[division.degrees.place_of(rank).stage]
    heads = max((mixer.query_heads for mixer in spec.mixers if isinstance(mixer, MlaSpec)), default=0)
    total = 0
    for whole in adaptable_matrices(spec, division.degrees.tensor, stage, division.kv_only):
        matrix, _, ranks = division.share_of(whole, rank)
        outputs = matrix.outputs // (ranks if matrix.split == "outputs" else 1)
        inputs = matrix.inputs // (ranks if matrix.split == "inputs" else 1)
        total += outputs + _copies_of_a(matrix.name, heads // ranks) * inputs
    return total


def _copies_of_a(name: str, own_heads: int) -> int:
    """MLA runs two of its matrices in pieces: a head's keys and its values, and the latent and the rotary key."""
    if name.endswith(".kv_b_proj"):
        return 2 * own_heads
    return 2 if name.endswith(".kv_a_proj_with_mqa") else 1
