"""What is read of PEFT's files, and what is refused."""

import json
import re
import shutil
import subprocess
import sys
from unittest.mock import Mock

import pytest
import regex
import torch
from safetensors.torch import load_file, save_file

from support.adapters import write_adapter
from transom import TransomError
from transom.services.models.adapters import files
from transom.services.models.adapters.config import parse_config
from transom.services.models.adapters.reader import read_adapter
from transom.services.models.config import read_spec
from transom.services.models.loading.checkpoint import find_checkpoint

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LAYER = "base_model.model.model.layers.5"
A, B = (f"{LAYER}.mlp.down_proj.lora_{part}.weight" for part in "AB")


def read(model, folder, max_rank=64):
    return read_adapter(str(folder), find_checkpoint(str(model), None), read_spec(model), max_rank)


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    return write_adapter(tiny("gemma3"), tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "adapter")


@pytest.fixture
def refuses(tiny, folder):
    def check(cause, **limits):
        with pytest.raises(TransomError, match=f"^the adapter {folder} cannot be used: .*{re.escape(cause)}"):
            read(tiny("gemma3"), folder, **limits)

    return check


def edit_config(folder, **fields):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | fields))


def edit_tensors(folder, change):
    tensors = load_file(folder / WEIGHTS)
    changed = {name: tensor.clone() for name, tensor in (tensors | change(tensors)).items() if tensor is not None}
    save_file(changed, folder / WEIGHTS)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("use_dora", True),
        ("lora_bias", True),
        ("bias", "all"),
        ("modules_to_save", ["lm_head"]),
        ("init_lora_weights", "pissa_niter_4"),
        ("alora_invocation_tokens", [5]),
        ("target_parameters", ["gate_up_proj"]),
        ("layer_replication", [[0, 2]]),
        ("trainable_token_indices", [3]),
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("of_a_later_release", 1),
        ("r", 0),
        ("lora_alpha", float("nan")),
        ("rank_pattern", {"q_proj": "high"}),
        ("target_modules", ["q_proj"]),
        ("exclude_modules", ".*down_proj"),
        ("layers_to_transform", 1),
    ],
)
def test_a_config_is_refused_by_its_field(folder, refuses, field, value):
    edit_config(folder, **{field: value})
    refuses(f"its config's {field} ")


@pytest.mark.parametrize("pattern", ["(", pytest.param("(.*)*(.*)*(.*)*(.*)*(.*)*\\1\\2[!?]", marks=pytest.mark.wide)])
def test_a_broken_or_endless_pattern_is_refused(folder, refuses, pattern):
    edit_config(folder, alpha_pattern={pattern: 1})
    refuses("cannot be used: ")


def test_the_first_pattern_that_matches_a_dotted_suffix_wins():
    ranks = {"p_proj": 1, "^mlp.up_proj": 2, "(1|2).mlp.(up|down)_proj": 3, "model.layers.1.mlp.up_proj": 4}
    config = parse_config({"peft_type": "LORA", "r": 9, "rank_pattern": ranks | {"up_proj|gate_proj": 5}})
    modules = ["1.mlp.up_proj", "11.mlp.up_proj", "1.mlp.gate_proj", "3.mlp.down_proj"]
    assert [config.rank_of(f"model.layers.{module}") for module in modules] == [3, 5, 5, 9]


def test_a_pattern_for_each_module_is_compiled_once(monkeypatch):
    """EVA writes such configs. For a large model, they have more patterns than the library's own cache holds."""
    ranks = {f"model.layers.{layer}.mlp.up_proj": layer + 1 for layer in range(20)}
    compiler = Mock(wraps=regex.compile)
    monkeypatch.setattr(regex, "compile", compiler)
    config = parse_config({"peft_type": "LORA", "rank_pattern": ranks})
    assert {module: config.rank_of(module) for module in ranks} == ranks
    assert compiler.call_count == len(ranks)


@pytest.mark.parametrize(("name", "shown"), [("a\nb", "a\\nb"), ("\ud800", "\\ud800")])
def test_a_refusal_is_one_line_of_printable_text(folder, refuses, name, shown):
    edit_config(folder, **{name: 1})
    refuses(f"its config's {shown} = 1")


def test_the_home_of_a_mistyped_user_is_refused(tiny):
    with pytest.raises(TransomError, match="~no-such-user/sql is neither a folder"):
        read(tiny("gemma3"), "~no-such-user/sql")


def moved_to(module):
    return lambda tensors: {f"{module}.lora_A.weight": tensors[A], f"{module}.lora_B.weight": tensors[B]}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (moved_to(f"{LAYER}.mlp.sideways_proj"), "sideways_proj.lora_A.weight matches no linear layer"),
        (moved_to("base_model.model.model.layers.6.mlp.down_proj"), "layers.6.mlp.down_proj.lora_A.weight matches no"),
        (moved_to("base_model.model.model.vision_tower.fc1"), "vision_tower.fc1.lora_A.weight matches no"),
        (moved_to(f"{LAYER}.mlp.experts.0.down_proj"), "is for routed experts"),
        (moved_to("base_model.model.language_model.layers.5.mlp.down_proj"), "is for the same layer as"),
        (moved_to("model.layers.5.mlp.down_proj"), "is not named as PEFT does"),
        (lambda tensors: {f"{LAYER}.mlp.up_proj.lora_magnitude_vector": tensors[A]}, "vector is not supported"),
        (lambda tensors: {"base_model.model.model.embed_tokens.lora_embedding_A": tensors[A]}, "_A is not supported"),
        (lambda tensors: {A: None}, f"{A} is missing"),
        (lambda tensors: {B: tensors[B][1:]}, f"{B} has shape (63, 4), but its config and the model's say (64, 4)"),
        (lambda tensors: {A: tensors[A] / 0}, f"{A} is not finite"),
        (lambda tensors: {A: torch.full_like(tensors[A], torch.nan).bfloat16()}, f"{A} is not finite"),
        (lambda tensors: {A: tensors[A].int()}, f"{A} is I32"),
        (dict.fromkeys, "it has no tensor for a layer"),
    ],
)
def test_a_tensor_is_refused_by_its_name(folder, refuses, change, cause):
    edit_tensors(folder, change)
    refuses(cause)


def test_a_rank_above_the_limit_names_the_flag(refuses):
    refuses("has rank 4, and --max-lora-rank is 3", max_rank=3)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (WEIGHTS, lambda content: content[:-1], "its header describes"),
        (WEIGHTS, lambda _: b"", "its header cannot be read"),
        (WEIGHTS, lambda _: b"version https://git-lfs.github.com/spec/v1\n", "not a valid safetensors file"),
        (CONFIG, lambda content: content[:-1], "is not valid JSON"),
        (CONFIG, lambda _: b"[]", "does not hold a JSON object"),
    ],
)
def test_a_damaged_file_is_refused(folder, refuses, name, change, cause):
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    refuses(cause)


def test_a_missing_or_pickled_file_is_refused(folder, refuses):
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    refuses("a pickled adapter_model.bin is not supported")
    (folder / CONFIG).unlink()
    refuses("it has no adapter_config.json")


def test_the_digest_follows_each_weight_and_field_but_not_the_configs_encoding(tiny, folder):
    def digest():
        return read(tiny("gemma3"), folder).digest

    first = digest()
    (folder / CONFIG).write_text((folder / CONFIG).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert digest() == first
    (folder / CONFIG).write_text((folder / CONFIG).read_text("utf-8-sig"))
    edit_config(folder, lora_alpha=9)
    second = digest()
    content = bytearray((folder / WEIGHTS).read_bytes())
    content[-4] ^= 1
    (folder / WEIGHTS).write_bytes(content)
    assert len({first, second, digest()}) == 3


def test_a_name_on_the_hub_fetches_only_the_two_files(tiny, written, monkeypatch):
    asked = []

    def download(name, allow_patterns, **_):
        asked.append((name, allow_patterns))
        return written

    monkeypatch.setattr(files, "snapshot_download", download)
    assert read(tiny("gemma3"), "someone/adapter").digest == read(tiny("gemma3"), written).digest
    assert asked == [("someone/adapter", [CONFIG, WEIGHTS])]


def test_a_towers_tensors_count_only_if_they_were_trained(tiny, tmp_path):
    model = tiny("gemma3-multimodal")
    assert read(model, write_adapter(model, tmp_path)).changes_towers
    edit_tensors(tmp_path, lambda tensors: {name: 0 * tensors[name] for name in tensors if re.search("vis.*_B", name)})
    assert not read(model, tmp_path).changes_towers


@pytest.mark.wide
def test_the_reader_needs_no_torch():
    code = "import sys, transom.services.models.adapters.reader; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
