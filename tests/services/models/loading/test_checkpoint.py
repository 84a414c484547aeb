"""Finding a checkpoint, and what is said of a damaged one."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.pair import Pair
from transom import TransomError
from transom.services.models.loading.checkpoint import find_checkpoint


def rewrite_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot read .*config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "not a valid safetensors file"),
        (
            lambda folder: rewrite_weights(folder, lambda old: {k: v.to(torch.int8) for k, v in old.items()}),
            "is I8; quantized weights are not supported",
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
