"""Opens a drafter's weights, and loads a head beside its target."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from transom import TransomError
from transom.services.kernels.batch import Array
from transom.services.models.decoder import Decoder
from transom.services.models.drafters.eagle3 import load_eagle3
from transom.services.models.drafters.head import Head
from transom.services.models.drafters.mtp import load_mtp
from transom.services.models.drafters.spec import DrafterSpec, MtpSpec
from transom.services.models.drafters.stack import HeadLoader
from transom.services.models.layers.decoder_layer import Slot
from transom.services.models.layers.embedding import TokenTable, is_stored, load_embedding
from transom.services.models.layers.mixers.rope import RopeTables
from transom.services.models.loading.shard import Shard
from transom.services.models.loading.weights import Weights
from transom.services.models.ranks import Ranks


def open_weights(drafter: DrafterSpec, files: list[Path]) -> Weights:
    """For MTP the files are the target's. Call this before the target is loaded, so that a refusal is quick."""
    weights = Weights(files, drafter.model.tensor_names, drafter.model.quantization)
    if drafter.method == "mtp" and "enorm.weight" not in weights:
        missing = weights.names.translate("enorm.weight")
        raise TransomError(
            f"the method mtp needs the checkpoint's MTP weights, and it has no tensor {missing}; "
            "transformers and many quantizers leave them out when they save a model"
        )
    if drafter.method == "eagle3" and "layers.0.hidden_norm.weight" not in weights:
        raise TransomError("the drafter has no hidden_norm, and so is not an EAGLE-3 head")
    return weights


def drafters_shard(targets: Shard[Array], drafter: DrafterSpec, weights: Weights) -> Shard[Array]:
    """Replicas draft at their own times, so a drafter's experts are dealt only among the ranks of its own."""
    return Shard(
        weights=weights,
        backend=targets.backend,
        dtype=targets.dtype,
        ranks=targets.ranks,
        hidden_size=drafter.model.decoder.hidden_size,
        tokens_per_block=targets.tokens_per_block,
        kv_element=targets.kv_element,
        round_to=drafter.rounding(targets.round_to),
        mesh=targets.mesh._replace(data=Ranks()),
        has_whole_experts=targets.has_whole_experts,
    )


def load_head(
    targets_shard: Shard[Array],
    target: Decoder[Array],
    drafter: DrafterSpec,
    weights: Weights,
    slots: Sequence[Slot],
    max_length: int,
) -> Head[Array]:
    """Load a head on the target's last stage, with a slot for each of `DrafterSpec.caches`.

    Beside a target that only makes KV, so does the head.
    """
    assert drafter.head is not None
    shard = drafters_shard(targets_shard, drafter, weights)
    own = drafter.model.decoder
    ropes = RopeTables(shard.backend, max_length, own.max_positions)
    loader = HeadLoader(shard, own, ropes, kv_only=target.head is None)
    try:
        embedding = _embedding(shard, targets_shard, target, drafter)
        if isinstance(drafter.head, MtpSpec):
            head = load_mtp(loader, drafter.head, slots, embedding, target.head)
        else:
            head = load_eagle3(loader, drafter.head, slots, drafter.target.decoder, embedding, target.head)
        weights.refuse_unused()
    except TransomError as error:
        raise TransomError(f"cannot load the drafter: {error}") from None
    return head


def _embedding(
    shard: Shard[Array], targets_shard: Shard[Array], target: Decoder[Array], drafter: DrafterSpec
) -> TokenTable[Array]:
    """A head is trained on the target's table as it is stored, without the factor that some families apply."""
    own = drafter.model.decoder
    is_as_wide = own.hidden_size == drafter.target.decoder.hidden_size
    if drafter.method == "eagle3" and (not is_as_wide or _has_another_embedding(shard, targets_shard)):
        return load_embedding(shard, replace(own, vocab_size=drafter.target.vocab_size))
    shard.weights.skip("embed_tokens")
    return replace(target.embedding or load_embedding(targets_shard, drafter.target.decoder), scale=1.0)


def _has_another_embedding(shard: Shard[Array], targets_shard: Shard[Array]) -> bool:
    """Many heads store a mere copy of the target's, which is larger than all their other weights together."""
    if not is_stored(shard, "embed_tokens"):
        return False
    name = "embed_tokens.weight"
    both = (shard.weights, targets_shard.weights)
    if not all(name in each and not each.is_quantized("embed_tokens") for each in both):
        return True
    own, targets = (each.peek(name) for each in both)
    return own.dtype != targets.dtype or not own.equal(targets)
