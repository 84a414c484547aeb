"""Each kind of parallelism on each side, as real processes on gloo and UCX, against Hugging Face."""

import pytest

from support.layout_checks import check_pair, started
from support.layout_pairs import PAIRS


@pytest.mark.parametrize(
    "pair", [PAIRS[0], *(pytest.param(each, marks=pytest.mark.wide) for each in PAIRS[1:])], ids=str
)
def test_a_pair_of_layouts_answers_rightly_and_moves_the_planned_bytes(tiny, tmp_path, pair):
    model = tiny(pair.model)
    # The cpu backend rounds the activations of a quantized model too, which its twin does not.
    backend = "torch" if pair.quantization else "cpu"
    with started(pair, model, "--threads=1", f"--backend={backend}") as service:
        check_pair(pair, model, service, tmp_path)
