"""Which layouts a model can take, and what a refusal suggests."""

import re

import pytest

from transom import TransomError
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup.parallelism import check_parallelism
from transom.services.models.config import read_spec
from transom.services.models.stages import possible_starts, stage_layers

SIZES = ("tensor_parallel_size", "context_parallel_size", "pipeline_parallel_size", "data_parallel_size")


def refusal(model, role="generation", **options):
    with pytest.raises(TransomError) as raised:
        check_parallelism(read_spec(model), WorkerOptions(**options), role)
    return str(raised.value)


@pytest.mark.parametrize(
    ("name", "role", "options", "cause", "nearest"),
    [
        ("gemma3", "generation", {"tensor_parallel_size": 3}, "4 query heads", [(4, 1, 1, 1), (1, 1, 3, 1)]),
        ("gemma3", "generation", {"tensor_parallel_size": 8}, "4 query heads", [(4, 1, 1, 1), (4, 2, 1, 1)]),
        ("gemma3", "context", {"tensor_parallel_size": 8}, "4 query heads", [(4, 1, 1, 1), (4, 1, 2, 1)]),
        ("gemma3", "context", {"context_parallel_size": 2}, "is for generation workers", [(1, 1, 1, 1), (1, 1, 2, 1)]),
        ("gemma3", "generation", {"context_parallel_size": 3}, "--tokens-per-block 32", [(1, 4, 1, 1), (1, 2, 1, 1)]),
        ("gemma3", "generation", {"pipeline_parallel_size": 7}, "6 layers make at most 6 stages", [(1, 1, 6, 1)]),
        ("gemma3", "generation", {"tensor_parallel_size": 2, "nnodes": 3}, "--nnodes 3", [(2, 1, 3, 1), (1, 1, 3, 1)]),
        ("gemma3", "generation", {"data_parallel_size": 200, "tensor_parallel_size": 2}, "400 ranks", [(2, 1, 1, 128)]),
        ("gpt-oss", "context", {"data_parallel_size": 6, "enable_expert_parallel": True}, "5 experts", [(1, 1, 1, 5)]),
    ],
)
def test_a_refusal_names_its_cause_and_layouts_that_work(tiny, name, role, options, cause, nearest):
    fault, _, *lines = refusal(tiny(name), role, **options).splitlines()
    assert cause in fault
    suggested = []
    for line in lines:
        sizes = {f"{kind}_parallel_size": size for kind, size in re.findall(r"--(\w+)-parallel-size (\d+)", line)}
        suggested.append(WorkerOptions(**options | dict.fromkeys(SIZES, 1) | sizes))
        check_parallelism(read_spec(tiny(name)), suggested[-1], role)
    assert set(nearest) <= {each.degrees for each in suggested}


def test_a_suggestion_can_be_copied_as_a_whole_layout(tiny):
    message = refusal(tiny("gpt-oss"), data_parallel_size=6, enable_expert_parallel=True, nnodes=2)
    assert "  --data-parallel-size 4 --enable-expert-parallel --nnodes 2" in message.splitlines()


def test_expert_parallelism_needs_experts(tiny):
    assert "this one has none" in refusal(tiny("gemma3"), enable_expert_parallel=True)


@pytest.mark.parametrize(
    ("name", "partition", "message"),
    [
        ("gemma3", "2,2", "has 4 layers, and the model has 6; 3,3 would work"),
        ("gemma4", "3,3", "at layer 3, which parts a layer from an earlier one that it reads; 2,4 would work"),
        ("glm-5", "1,3", "at layer 1, which parts a layer from an earlier one that it reads; 2,2 would work"),
        ("nemotron-h", "6,1", "at layer 6, after the last one that writes to the cache; 4,3 would work"),
    ],
)
def test_a_partition_that_cannot_work_is_refused_with_one_that_does(tiny, name, partition, message):
    assert refusal(tiny(name), pipeline_parallel_size=2, pipeline_layer_partition=partition).endswith(message)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "glm-5", "nemotron-h"])
def test_every_number_of_stages_that_is_allowed_gets_all_layers_in_order(tiny, name):
    decoder = read_spec(tiny(name)).decoder
    possible = possible_starts(decoder)
    for count in range(1, len(possible) + 2):
        stages = stage_layers(decoder, count)
        assert [layer for stage in stages for layer in stage] == list(range(len(decoder.layers)))
        assert len(stages) == count and all(stage and stage.start in [0, *possible] for stage in stages)


def test_spare_layers_go_to_the_early_stages(tiny):
    assert list(map(len, stage_layers(read_spec(tiny("gemma3")).decoder, 4))) == [2, 2, 1, 1]


@pytest.mark.parametrize("text", ["1,3,2", " 1, 3 ,2 ", "1 3 2"])
def test_a_partition_is_read_as_people_type_it(text):
    assert WorkerOptions(pipeline_parallel_size=3, pipeline_layer_partition=text).layer_counts == (1, 3, 2)
