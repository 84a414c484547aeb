"""What a drafter's config is read as, and what is refused."""

import json

import pytest
import torch

from support.checkpoints import edited_copy, folder_with_config, stored_tensors
from support.drafter_checkpoints import random_eagle3, with_random_mtp
from support.head_rig import HeadRig
from support.packers import with_tensors
from transom import TransomError
from transom.services.models.config import read_spec
from transom.services.models.drafters.config import read_drafter
from transom.services.models.drafters.sizes import drafter_bytes, relative_cost
from transom.services.models.weight_sizes import Division
from transom.transceiver.sharding import Degrees

TAPS = "eagle_aux_hidden_state_layer_ids"
LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
LLAMA_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
# As EAGLE-3's authors publish it, with nothing in its name to tell it from a whole model.
AUTHORS = LLAMA_8B | {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1, "draft_vocab_size": 32000}
SPECULATORS = {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3", "draft_vocab_size": 32000}
SPECULATORS |= {"target_hidden_size": None, "transformer_layer_config": LLAMA_8B | {"num_hidden_layers": 1}}


@pytest.fixture
def read(tmp_path):
    """Read a drafter of which, as of its target, there is only a config."""

    def read_configs(method, config=None, target=LLAMA_8B):
        target_folder = folder_with_config(tmp_path / "target", **target)
        folder = config and folder_with_config(tmp_path / "drafter", **config)
        return read_drafter(method, read_spec(target_folder), target_folder, folder, by_type_alone=True)

    return read_configs


@pytest.mark.parametrize(
    "config",
    [
        AUTHORS,
        SPECULATORS,
        SPECULATORS | {TAPS: [2, 16, 29]},
        AUTHORS | {"eagle_config": {TAPS: [1, 15, 28], "use_aux_hidden_state": True}},
        AUTHORS | {"sliding_window": 4096, "use_sliding_window": False},
    ],
)
def test_each_makers_config_of_one_head_is_read_alike(read, config):
    drafter = read("eagle3", config)
    assert drafter.taps.layers == (2, 16, 29)
    assert [cache.label for cache in drafter.caches] == ["draft-full"]
    assert drafter.looks_ahead
    assert drafter.identity() == read("eagle3", AUTHORS).identity()


def test_whatever_changes_a_heads_kv_changes_its_identity(read):
    changes = [{}, {TAPS: [2, 16, 30]}, {"rope_theta": 5e5}, {"rms_norm_eps": 1e-3}]
    changes += [{name: True} for name in ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")]
    assert len({read("eagle3", AUTHORS | change).identity() for change in changes}) == len(changes)


def test_a_draft_models_keys_do_not_look_ahead_and_its_vocabulary_may_be_padded(read):
    drafter = read("draft_model", LLAMA_8B | {"num_hidden_layers": 2, "vocab_size": 128384})
    assert not drafter.looks_ahead and drafter.taps is None
    assert [cache.label for cache in drafter.caches] == ["draft-full"] * 2
    assert "the drafter's 32 query heads" in drafter.tensor_fault(3)


def test_a_draft_costs_the_share_of_the_weights_that_it_reads(read):
    layer = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    head = layer + 4096 * (4096 + 2 * 1024) + 3 * 4096 * 4096 + 32000 * 4096
    eagle3 = read("eagle3", AUTHORS)
    assert drafter_bytes(eagle3, Division(), 2, None) == [2 * head]
    assert relative_cost(eagle3, 2, None) == pytest.approx(head / (32 * layer + 128256 * 4096))
    assert relative_cost(read("draft_model", LLAMA_8B), 2, "int8") == 1


def test_every_replica_has_all_of_deepseeks_mtp_layer_and_a_draft_reads_few_of_its_experts(read):
    mtp = read("mtp", target={"model_type": "deepseek_v3", "num_nextn_predict_layers": 1})
    # Its makers give 14 billion parameters, with the copies of the embedding and of the output head.
    [size] = drafter_bytes(mtp, Division(), 1, None)
    assert size + 2 * 129280 * 7168 == pytest.approx(14e9, rel=0.05)
    assert drafter_bytes(mtp, Division(Degrees(data=4), has_whole_experts=True), 1, None) == [size] * 4
    # A layer and the output head, of 37 billion active parameters.
    assert relative_cost(mtp, 2, None) == pytest.approx(1.6 / 37, rel=0.05)


@pytest.mark.parametrize(
    ("method", "config", "target", "message"),
    [
        ("mtp", None, LLAMA_8B, "does not support llama models, only deepseek_v2, deepseek_v3"),
        ("mtp", None, {"model_type": "deepseek_v3", "num_nextn_predict_layers": 0}, "num_nextn_predict_layers is 0"),
        ("mtp", None, {"model_type": "qwen3_5_text", "mtp_num_hidden_layers": 0}, "mtp_num_hidden_layers is 0"),
        ("mtp", None, {"model_type": "qwen3_5_text", "mtp_use_dedicated_embeddings": True}, "dedicated_embeddings"),
        ("mtp", AUTHORS, {"model_type": "deepseek_v3"}, "takes no other model"),
        ("eagle3", LLAMA_8B | {"num_hidden_layers": 1}, LLAMA_8B, "not an EAGLE-3 head; those of EAGLE-1, EAGLE-2"),
        ("eagle3", SPECULATORS | {"speculators_model_type": "dflash"}, LLAMA_8B, "not an EAGLE-3 head"),
        ("eagle3", AUTHORS | {"eagle_config": {"use_aux_hidden_state": False}}, LLAMA_8B, "use_aux_hidden_state"),
        ("eagle3", AUTHORS | {"model_type": "kimi_k2"}, LLAMA_8B, "'kimi_k2', and must be llama or qwen3"),
        ("eagle3", AUTHORS | {"hidden_size": 2048}, LLAMA_8B, "hidden size of 2048, and the target's is 4096"),
        ("eagle3", AUTHORS | {"vocab_size": 151936}, LLAMA_8B, "vocabulary of 151936, and the target's is 128256"),
        ("eagle3", AUTHORS | {"draft_vocab_size": 200000}, LLAMA_8B, "draft_vocab_size = 200000"),
        ("eagle3", AUTHORS | {"num_key_value_heads": "8"}, LLAMA_8B, "config.json is not valid"),
        ("eagle3", SPECULATORS | {TAPS: [2, 40, 77]}, LLAMA_8B, r"\[2, 40, 77\], .* the target's 32"),
        ("eagle3", SPECULATORS | {TAPS: "2,16"}, LLAMA_8B, f"{TAPS} = '2,16'"),
        ("eagle3", AUTHORS, LLAMA_8B | {"num_hidden_layers": 4}, rf"\[2, 2, 1\], .* {TAPS} sets them"),
        ("eagle3", AUTHORS, {"model_type": "deepseek_v4"}, "deepseek_v4 models have hyper-connections"),
        ("draft_model", AUTHORS, LLAMA_8B, "it is an EAGLE head"),
        ("draft_model", {"model_type": "qwen3_next"}, LLAMA_8B, "it has recurrent layers"),
        ("draft_model", {"model_type": "gpt_neo"}, {"model_type": "mistral"}, "it has learned 2048 positions"),
        ("draft_model", {"model_type": "bert"}, LLAMA_8B, "drafter cannot draft .* 'bert' is not supported"),
    ],
)
def test_what_cannot_draft_is_refused_by_name(read, method, config, target, message):
    with pytest.raises(TransomError, match=message):
        read(method, config, target)


def test_a_draft_model_must_spell_the_ordinary_tokens_as_the_target_does(tiny, tmp_path):
    target = tiny("llama")

    def read_with_tokenizer(name, text):
        folder = edited_copy(target, tmp_path / name)
        (folder / "tokenizer.json").write_text(text)
        return read_drafter("draft_model", read_spec(target), target, folder)

    text = (target / "tokenizer.json").read_text()
    assert read_with_tokenizer("tuned", text.replace("</s>", "<|end|>")).method == "draft_model"
    swapped = json.loads(text)
    vocab = swapped["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    with pytest.raises(TransomError, match=r"its tokenizer is not the target's: token \d+ is 'b', and there 'a'"):
        read_with_tokenizer("other", json.dumps(swapped))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"midlayer.hidden_norm.weight": None}, "has no hidden_norm, and so is not an EAGLE-3 head"),
        ({"d2t": None}, "cannot load the drafter: the checkpoint has no tensor d2t"),
        ({"d2t": torch.full((200,), 101)}, "d2t maps token 199 to 300, but the target has 300 tokens"),
        ({"fc.weight": torch.zeros(64, 128)}, r"fc.weight has shape \(64, 128\), but the config says \(64, 192\)"),
        ({"mask_hidden": torch.zeros(1, 192)}, "tensor mask_hidden is not supported"),
    ],
)
def test_a_head_with_wrong_tensors_is_refused(tiny, tmp_path, changes, message):
    head = random_eagle3(tiny("llama"), tmp_path / "head")
    tensors = {name: tensor for name, tensor in (stored_tensors(head) | changes).items() if tensor is not None}
    with pytest.raises(TransomError, match=message):
        HeadRig(tiny("llama"), with_tensors(head, tmp_path / "wrong", tensors))


def test_a_checkpoint_without_its_mtp_weights_is_refused(tiny, tmp_path):
    with pytest.raises(TransomError, match=r"has no tensor layers\.3\.enorm\.weight"):
        HeadRig(edited_copy(tiny("deepseek-v3"), tmp_path / "saved", num_nextn_predict_layers=1))
    with pytest.raises(TransomError, match=r"has no tensor mtp\.pre_fc_norm_embedding\.weight"):
        HeadRig(tiny("qwen3.5"))


def test_an_mtp_layer_with_an_unknown_tensor_is_refused_and_a_second_layer_is_not(tiny, tmp_path):
    model = with_random_mtp(tiny("qwen3.5"), tmp_path / "model")
    tensors = stored_tensors(model) | {"mtp.layers.1.mlp.up_proj.weight": torch.zeros(1)}
    assert HeadRig(with_tensors(model, tmp_path / "two", tensors)).head.vocabulary
    with pytest.raises(TransomError, match=r"mtp\.fc\.bias is not supported"):
        HeadRig(with_tensors(model, tmp_path / "biased", tensors | {"mtp.fc.bias": torch.zeros(64)}))
