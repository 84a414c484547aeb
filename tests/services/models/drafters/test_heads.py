"""A head gives the same drafts however its target is run, split or stored, and leaves the target's answers alone."""

from functools import cache

import pytest
import torch

from support.checkpoints import random_prompt, stored_tensors
from support.drafter_checkpoints import good_eagle3, predictable, random_eagle3, with_good_mtp, with_random_mtp
from support.forked_ranks import on_ranks
from support.head_rig import HeadRig
from support.packers import BlockFp8, quantized_copies, with_tensors
from support.reference import TOLERANCE, reference_logprobs
from transom.services.kernels.cpu.team import Team
from transom.services.kernels.torch.backend import TorchBackend
from transom.services.models.drafters.sizes import drafter_bytes
from transom.services.models.expert_exchange import ExpertExchange
from transom.services.models.weight_sizes import Division, shard_bytes
from transom.transceiver.sharding import Degrees

TOKENS = random_prompt(38)
TAPS = "eagle_aux_hidden_state_layer_ids"
# The target, and the fields of its EAGLE-3 head, or None for MTP.
PAIRINGS = {
    "eagle3": ("gemma3", {}),
    "mtp": ("deepseek-v3", None),
    "qwen-mtp": ("qwen3-next", None),
    "sparse-mtp": ("glm-5", None),
    "after-the-last-kv": ("gemma4", {TAPS: [1, 4, 5], "layers": {"num_hidden_layers": 2}}),
    "after-the-last-layer": ("nemotron-h", {TAPS: [0, 3, 7]}),
    "learned-positions": ("gpt-neo", {"layout": "speculators", "has_embedding": True}),
}
EVERY = [name if name in ("eagle3", "mtp") else pytest.param(name, marks=pytest.mark.wide) for name in PAIRINGS]


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    def build(name):
        target, fields = PAIRINGS[name]
        folder = tmp_path_factory.mktemp(name)
        if fields is None:
            return with_random_mtp(tiny(target), folder), None
        return tiny(target), random_eagle3(tiny(target), folder, **fields)

    return cache(build)


def assert_same(ours, theirs, tolerance=0.0):
    assert ours[0] == theirs[0]
    torch.testing.assert_close(ours[1], theirs[1], atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", EVERY)
def test_the_target_answers_as_without_a_head(folders, name):
    target, eagle3 = folders(name)
    logprobs = HeadRig(target, eagle3, "cpu").run_target(TOKENS).log_softmax(0)
    torch.testing.assert_close(logprobs, reference_logprobs(target, TOKENS, [0])[0], atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("name", EVERY)
def test_chunks_and_single_tokens_give_the_same_bits(folders, name):
    whole = HeadRig(*folders(name), "cpu").drafts_after(TOKENS)
    for chunk in (1, 7):
        assert_same(HeadRig(*folders(name), "cpu").drafts_after(TOKENS, chunk=chunk), whole)


def test_replays_keep_the_features_and_run_the_head(folders, monkeypatch):
    rig = HeadRig(*folders("eagle3"), "cpu")
    replays = []
    replay = Team.replay
    monkeypatch.setattr(Team, "replay", lambda *given: replays.append(given) or replay(*given))
    rig.prefill(TOKENS[:20])
    for position in range(19, len(TOKENS) - 1):
        rig.run_target([TOKENS[position]], position)
        state = rig.run_head([TOKENS[position + 1]], position)
    assert len(replays) > 30
    assert_same(rig.draft(state, len(TOKENS) - 1, 4), HeadRig(*folders("eagle3"), "cpu").drafts_after(TOKENS))


@pytest.mark.parametrize("name", EVERY)
def test_a_context_worker_writes_the_same_kv_without_the_rest_of_the_head(folders, name):
    context, generation = (HeadRig(*folders(name), "cpu", kv_only) for kv_only in (True, False))
    assert context.prefill(TOKENS, chunk=11) is None
    generation.prefill(TOKENS)
    assert context.draft_pages.any() and context.pool.equal(generation.pool)
    assert context.target.head is None and context.head.vocabulary is None and context.head.layers.ending is None


@pytest.mark.parametrize("kv_only", [True, False])
@pytest.mark.parametrize("name", EVERY)
def test_features_come_through_a_pipeline(folders, name, kv_only):
    whole = HeadRig(*folders(name), "cpu", kv_only)
    stages = [range(1), range(1, 2), range(2, len(whole.drafter.target.decoder.layers))]
    if name == "sparse-mtp":  # whose second layer reads the choice of its first
        stages[:2] = [range(2)]
    staged = HeadRig(*folders(name), "cpu", kv_only, stages)
    whole.prefill(TOKENS)
    staged.prefill(TOKENS, chunk=11)
    assert staged.draft_pages.any() and staged.pool.equal(whole.pool)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["eagle3", "mtp", "qwen-mtp", "learned-positions"])
def test_two_ranks_draft_as_one(folders, name):
    paths = folders(name)

    def draft(meeting):
        drafts, logits = HeadRig(*paths, mesh=meeting.join()).drafts_after(TOKENS)
        return drafts, logits.tolist()

    alone = HeadRig(*paths).drafts_after(TOKENS)
    for drafts, logits in on_ranks(Degrees(tensor=2), draft):
        assert_same((drafts, torch.tensor(logits)), alone, TOLERANCE)


@pytest.mark.wide
def test_a_replica_drafts_while_the_other_does_not(folders):
    paths = folders("mtp")

    def draft(meeting):
        mesh = meeting.join()
        rig = HeadRig(*paths, mesh=mesh, has_whole_experts=True, exchange=ExpertExchange())
        rig.run_target(TOKENS[:-1])
        if mesh.data.index == 0:
            return rig.draft(rig.run_head(TOKENS[1:]), len(TOKENS) - 1, 4)[0]
        return None

    expected, _ = HeadRig(*paths).drafts_after(TOKENS)
    assert on_ranks(Degrees(tensor=2, data=2), draft) == [expected, expected, None, None]


@pytest.mark.wide
@pytest.mark.parametrize("name", ["eagle3", "mtp"])
def test_triton_drafts_as_torch(folders, name):
    ours, theirs = (HeadRig(*folders(name), backend).drafts_after(TOKENS[:9], 2) for backend in ("triton", "torch"))
    assert_same(ours, theirs, TOLERANCE)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["eagle3", "mtp"])
def test_8_bit_kv_changes_the_drafts_logits_a_little(folders, name, backend):
    narrow, wide = (HeadRig(*folders(name), backend, kv_element=element) for element in ("int8", None))
    error = (narrow.drafts_after(TOKENS, 1)[1] - wide.drafts_after(TOKENS, 1)[1]).abs().mean()
    assert TOLERANCE < error < 0.1


@pytest.mark.wide
@pytest.mark.parametrize("name", ["mtp", "qwen-mtp", "eagle3"])
def test_a_quantized_head_drafts_as_its_twin(folders, name, tmp_path, backend):
    target, eagle3 = folders(name)
    copies = quantized_copies(eagle3 or target, tmp_path, BlockFp8(), wide=["eh_proj"])
    quantized, twin = (HeadRig(*((target, copy) if eagle3 else (copy, None)), backend) for copy in copies)
    assert quantized.drafter.model.quantization.rules
    assert_same(quantized.drafts_after(TOKENS), twin.drafts_after(TOKENS), TOLERANCE)


def test_a_copy_of_the_targets_embedding_and_a_missing_output_head_are_the_targets(tiny, tmp_path):
    target = tiny("llama")
    own = random_eagle3(target, tmp_path / "own", draft_vocab_size=300)
    tensors = stored_tensors(own) | {"embed_tokens.weight": stored_tensors(target)["model.embed_tokens.weight"]}
    del tensors["lm_head.weight"]
    rig = HeadRig(target, with_tensors(own, tmp_path / "sharing", tensors))
    assert rig.head.embedding.matrix is rig.target.embedding.matrix
    assert rig.head.vocabulary.output_head is rig.target.head


@pytest.mark.parametrize("kv_only", [False, True])
@pytest.mark.parametrize("name", EVERY)
def test_the_planned_size_is_that_of_the_loaded_matrices(folders, name, kv_only, monkeypatch):
    loaded = []
    matrix = TorchBackend.matrix
    monkeypatch.setattr(TorchBackend, "matrix", lambda *given: loaded.append(matrix(*given)) or loaded[-1])
    drafter = HeadRig(*folders(name), kv_only=kv_only).drafter
    division = Division(kv_only=kv_only)
    [planned] = drafter_bytes(drafter, division, 1, None)
    planned += shard_bytes(drafter.target, division, 1, None)[0]
    elements = sum(each.weight.numel() for each in loaded)
    # For a context worker, the plan counts the output projection of the last mixer too.
    assert elements <= planned <= elements * (1.06 if kv_only else 1)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["gemma3", "deepseek-v3", "qwen3-next"])
def test_the_constructed_heads_are_often_right_and_need_their_kv(tiny, tmp_path, name):
    """Tests of acceptance elsewhere would pass with a broken cache if this were not so."""
    target = predictable(tiny(name), tmp_path / "target")
    pairs = [(target, good_eagle3(target, tmp_path / "eagle3"))]
    if name != "gemma3":
        pairs.append((with_good_mtp(target, tmp_path / "mtp"), None))
    for pair in pairs:
        kept, lost = (HeadRig(*pair, "cpu").acceptance(TOKENS, 60, loses_kv) for loses_kv in (False, True))
        assert 0.4 < kept[0] < 0.95 and kept[1] > 0.25
        assert lost[0] < kept[0] - 0.2
