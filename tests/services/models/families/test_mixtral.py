"""Mixtral, against Hugging Face."""

import pytest
import transformers as hf

from support import checkpoints
from support.checkpoints import FULL, ROTARY, SLIDING, WINDOW, edited_copy, random_prompt, save_checkpoint
from support.pair import Pair
from support.reference import assert_right
from support.servers import TINY, started_apart
from transom import TransomError
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup.sizing import weight_bytes
from transom.services.models.config import read_spec

SHAPE = ROTARY | {"num_local_experts": 5, "num_experts_per_tok": 2}


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return save_checkpoint(hf.MixtralConfig(**SHAPE), tmp_path_factory.mktemp("mixtral"))


@pytest.mark.parametrize(("window", "blocks"), [(None, 38), (WINDOW, 3)])
def test_answers_are_right_across_the_link(mixtral, tmp_path, backend, window, blocks):
    # Mixtral renormalizes whatever norm_topk_prob says.
    folder = edited_copy(mixtral, tmp_path / "edited", sliding_window=window, norm_topk_prob=False)
    pair = Pair(folder, backend=backend, max_num_tokens=64)
    prompt = random_prompt(150)
    assert_right(folder, prompt, pair.answer(prompt, max_tokens=8))
    assert pair.blocks_moved == [blocks]


@pytest.mark.wide
@pytest.mark.parametrize("ranks", [1, 2])
def test_answers_are_right_between_real_processes(mixtral, ranks):
    with started_apart(mixtral, *TINY, f"--tensor-parallel-size={ranks}") as service:
        prompt = random_prompt(100)
        assert_right(mixtral, prompt, service.answer(prompt, max_tokens=16))
        assert (service.blocks_moved(), service.failures()) == ({"full": 25}, 0)


def test_the_tiny_checkpoint_has_the_published_names(mixtral):
    published = ["gate", "experts.4.w1", "experts.4.w2", "experts.4.w3"]
    assert {f"model.layers.0.block_sparse_moe.{name}.weight" for name in published} <= checkpoints.stored_tensors(
        mixtral
    ).keys()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_experts_per_tok": 6}, "num_experts_per_tok = 6"),
        ({"sliding_window": 0}, "sliding_window = 0"),
        ({"sliding_window": WINDOW, "layer_types": [FULL, SLIDING, FULL]}, "layer_types = "),
    ],
)
def test_what_is_not_supported_is_refused_by_name(mixtral, tmp_path, fields, message):
    with pytest.raises(TransomError, match=message):
        read_spec(edited_copy(mixtral, tmp_path / "edited", **fields))


def test_the_planned_weights_are_those_of_mixtral_8x7b(tmp_path):
    """Its shape is transformers' default."""
    spec = read_spec(checkpoints.folder_with_config(tmp_path, model_type="mixtral", torch_dtype="bfloat16"))
    assert weight_bytes(spec, WorkerOptions(tensor_parallel_size=2)) == pytest.approx(46.7e9, rel=0.001)
