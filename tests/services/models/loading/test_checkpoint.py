"""Which of a folder's files are served, against transformers, and what is said of a folder that is refused."""

import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import edited_copy, random_prompt, stored_tensors
from support.pair import Pair
from support.reference import assert_right
from support.servers import TINY, run_transom, served
from transom import TransomError
from transom.services.models.loading.checkpoint import find_checkpoint

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PROMPT = random_prompt(20)


def save(tensors, path):
    path.parent.mkdir(exist_ok=True)
    save_file(tensors, path, {"format": "pt"})


def write_index(path, weight_map):
    path.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def shards(folder):
    return sorted(folder.glob("model-*.safetensors"))


def weight_files(folder):
    return find_checkpoint(str(folder), None).weight_files()


def rewrite_weights(folder, change):
    save(change(load_file(folder / SINGLE)), folder / SINGLE)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot read .*config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "not a valid safetensors file"),
        (
            lambda folder: rewrite_weights(folder, lambda old: {k: v.to(torch.int8) for k, v in old.items()}),
            "is quantized, but its quantization_config does not say how",
        ),
    ],
)
def test_a_damaged_checkpoint_is_named(tiny, tmp_path, damage, message):
    folder = shutil.copytree(tiny("mistral"), tmp_path / "damaged")
    damage(folder)
    with pytest.raises(TransomError, match=message):
        Pair(folder)


def test_a_revision_of_a_folder_is_refused(tiny):
    with pytest.raises(TransomError, match="--revision is for models on the hub"):
        find_checkpoint(str(tiny("llama")), "main")


# Each of these gets a sharded folder and other weights for the same model, and returns the files that count.


def saved_again_whole(folder, other):
    save(other, folder / SINGLE)
    return [folder / SINGLE]


def saved_again_without_the_shards(folder, other):
    for shard in shards(folder):
        shard.unlink()
    return saved_again_whole(folder, other)


def saved_again_beside_a_broken_index(folder, other):
    (folder / INDEX).write_text("{")
    return saved_again_whole(folder, other)


def saved_again_over_a_shard(folder, other):
    first = shards(folder)[0]
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(first.name, SINGLE))
    first.unlink()
    return saved_again_whole(folder, other)


def with_stray_files(folder, other):
    listed = shards(folder)
    for name in ["consolidated", "adapter_model", "model.fp16", "model-00001-of-00099", "checkpoint-500/model"]:
        save(other, folder / f"{name}.safetensors")
    return listed


def with_a_tensor_in_two_shards(folder, other):
    for shard in shards(folder)[0], shards(folder)[-1]:
        save({"model.norm.weight": other["model.norm.weight"]} | load_file(shard), shard)
    return shards(folder)


def with_a_file_that_the_config_names(folder, other):
    save(stored_tensors(folder), folder / SINGLE)
    save(other, folder / "tuned.safetensors")
    edit_config(folder, transformers_weights="tuned.safetensors")
    return [folder / "tuned.safetensors"]


def with_an_index_that_the_config_names(folder, other):
    save(other, folder / "tuned" / "all.safetensors")
    write_index(folder / "tuned.safetensors.index.json", dict.fromkeys(other, "tuned/all.safetensors"))
    edit_config(folder, transformers_weights="tuned.safetensors.index.json")
    return [folder / "tuned" / "all.safetensors"]


@pytest.mark.parametrize(
    "arrange",
    [
        saved_again_whole,
        saved_again_without_the_shards,
        saved_again_beside_a_broken_index,
        saved_again_over_a_shard,
        with_stray_files,
        with_a_tensor_in_two_shards,
        with_a_file_that_the_config_names,
        with_an_index_that_the_config_names,
    ],
)
def test_the_weights_are_those_that_transformers_loads(tiny, tmp_path, arrange):
    folder = shutil.copytree(tiny("qwen2"), tmp_path / "model")
    files = arrange(folder, stored_tensors(tiny("qwen2", seed=1)))
    pair = Pair(folder, backend="torch")
    assert_right(folder, PROMPT, pair.answer(PROMPT))
    digests = b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)
    assert pair.generation.engine.info.model["weights"] == hashlib.sha256(digests).hexdigest()[:32]


def test_a_shard_may_have_the_name_of_the_single_file(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen2"), tmp_path / "model")
    first = shards(folder)[0]
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(first.name, SINGLE))
    first.rename(folder / SINGLE)
    assert_right(tiny("qwen2"), PROMPT, Pair(folder, backend="torch").answer(PROMPT))


@pytest.mark.parametrize(
    ("weight_map", "chosen", "message"),
    [
        ({"a": "gone.safetensors"}, None, f"has no gone.safetensors, which {INDEX} names"),
        ({"a": "../other/model.safetensors"}, None, "outside the folder"),
        ({}, None, "has no weight_map"),
        (["a"], None, "has no weight_map"),
        (None, "gone.safetensors", "has no gone.safetensors, which the config's transformers_weights names"),
        (None, "sub/../../other/model.safetensors", "transformers_weights names .* outside the folder"),
        (None, "pytorch_model.bin", "transformers_weights is 'pytorch_model.bin'; weights must be in safetensors"),
        (None, 3, "transformers_weights is '3'"),
    ],
)
def test_a_bad_name_of_a_weights_file_is_refused(tiny, tmp_path, weight_map, chosen, message):
    shutil.copytree(tiny("mistral"), tmp_path / "other")
    folder = edited_copy(tiny("qwen2"), tmp_path / "model", transformers_weights=chosen)
    if weight_map is not None:
        write_index(folder / INDEX, weight_map)
    with pytest.raises(TransomError, match=message):
        weight_files(folder)


def with_only_the_head(source, target):
    """Store a tied model's embedding under the name of its head."""
    folder = shutil.copytree(source, target, ignore=shutil.ignore_patterns("model*"))
    tensors = stored_tensors(source)
    [name] = [name for name in tensors if name.endswith(("embed_tokens.weight", "wte.weight"))]
    head = "language_model.lm_head.weight" if name.startswith("language_model") else "lm_head.weight"
    tensors[head] = tensors.pop(name)
    save(tensors, folder / SINGLE)
    return folder


@pytest.mark.parametrize("name", ["qwen3", "gpt-neo", "gemma3-multimodal"])
def test_tied_embeddings_may_be_stored_as_the_head(tiny, tmp_path, name):
    folder = with_only_the_head(tiny(name), tmp_path / "model")
    pair = Pair(folder, backend="torch")
    answer = pair.answer(PROMPT)
    assert_right(folder, PROMPT, answer)
    assert_right(tiny(name), PROMPT, answer)
    assert all(pair.blocks_moved)


def test_a_head_that_is_not_tied_does_not_stand_in_for_the_embedding(tiny, tmp_path):
    folder = with_only_the_head(tiny("qwen3"), tmp_path / "model")
    edit_config(folder, tie_word_embeddings=False)
    with pytest.raises(TransomError, match=r"has no tensor embed_tokens\.weight"):
        Pair(folder, backend="torch")


@pytest.mark.wide
def test_several_ranks_read_a_folder_as_one_does(tiny, tmp_path):
    folder = with_only_the_head(tiny("qwen3", seed=1), tmp_path / "model")
    for stale in tiny("qwen3").glob("model*"):
        shutil.copy(stale, folder)
    with served(folder, *TINY, "--tensor-parallel-size=2", "--backend=torch") as service:
        assert_right(folder, PROMPT, service.answer(PROMPT))


def with_an_adapter(folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "base_model_name_or_path": "maker/base"}')
    lora = {"base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight": torch.ones(2, 64)}
    save(lora, folder / "adapter_model.safetensors")
    return folder


def test_an_adapter_alone_is_refused_with_what_to_do(tmp_path):
    with pytest.raises(TransomError, match=r"has an adapter_config\.json.*serve its base model, with --lora-modules"):
        weight_files(with_an_adapter(tmp_path))


def test_an_adapter_beside_its_base_is_refused_with_what_to_do(tiny, tmp_path):
    folder = with_an_adapter(shutil.copytree(tiny("mistral"), tmp_path / "model"))
    with pytest.raises(TransomError, match=r"has an adapter_config\.json.*--lora-modules.*without the adapter"):
        Pair(folder)


@pytest.mark.wide
@pytest.mark.parametrize("command", ["serve", "plan"])
def test_a_command_exits_on_an_adapter(tiny, tmp_path, command):
    result = run_transom(command, with_an_adapter(shutil.copytree(tiny("mistral"), tmp_path / "model")))
    assert result.returncode == 1
    assert "has an adapter_config.json" in result.stderr
    assert "Traceback" not in result.stderr
