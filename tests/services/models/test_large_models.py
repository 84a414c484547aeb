"""What gpt-oss and DeepSeek add around the decoder: MXFP4, their published configs, and replies in channels."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.checkpoints import LARGE, byte_tokenizer, edited_copy, random_prompt
from support.pair import Pair
from support.reference import assert_right
from support.scripted import scripted_service
from support.servers import run_transom
from transom.services.models.config import read_spec
from transom.services.models.loading import mxfp4

MARKERS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"]
TEMPLATE = (
    "{# <|channel|> #}Reasoning: {{ reasoning_effort }}{% for m in messages %}"
    "<|start|>{{ m.role }}<|message|>{{ m.thinking or m.content }}<|end|>{% endfor %}<|start|>assistant"
)
THOUGHT = "<|channel|>analysis<|message|>Hm, é. Stop?<|end|><|start|>assistant"
TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def packed(*shape, exponents=(0, 250)):
    generator = torch.Generator().manual_seed(sum(shape))
    blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
    return blocks, torch.randint(*exponents, shape, generator=generator, dtype=torch.uint8)


@pytest.mark.parametrize("columns", [slice(0, 96), slice(48, 96), slice(5, 37)])
def test_mxfp4_is_dequantized_as_in_transformers(columns):
    blocks, scales = packed(1, 500, 3)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[0].T
    assert mxfp4.dequantize(blocks[0], scales[0], columns).equal(expected[:, columns])


def test_an_mxfp4_checkpoint_answers_as_its_dequantized_copy(tiny, tmp_path, backend):
    plain = edited_copy(tiny("gpt-oss"), tmp_path / "plain")
    quantized = edited_copy(plain, tmp_path / "quantized", quantization_config={"quant_method": "mxfp4"})
    tensors, quantized_tensors = load_file(plain / "model.safetensors"), {}
    for name, tensor in tensors.items():
        if tensor.dim() == 3:
            blocks, scales = packed(len(tensor), tensor.shape[2], tensor.shape[1] // 32, exponents=(121, 124))
            quantized_tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        else:
            quantized_tensors[name] = tensor
    for folder, content in ((quantized, quantized_tensors), (plain, tensors)):
        save_file(content, folder / "new", {"format": "pt"})
        (folder / "new").replace(folder / "model.safetensors")
    prompt = random_prompt(40)
    assert_right(plain, prompt, Pair(quantized, backend=backend).answer(prompt))


@pytest.mark.parametrize("name", ["gemma3", "qwen2", "gpt-neo", *LARGE, "deepseek-v2-lite"])
def test_the_planned_weights_are_the_checkpoints_matrices(tiny, name):
    tensors = {key: each for file in tiny(name).glob("*.safetensors") for key, each in load_file(file).items()}
    matrices = [each for key, each in tensors.items() if each.dim() > 1 and not key.endswith("bias")]
    assert read_spec(tiny(name)).parameters(1) == sum(map(torch.numel, matrices))


def test_plan_shows_what_each_rank_of_gpt_oss_120b_holds(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}')
    plan = json.loads(run_transom("plan", tmp_path, "--tensor-parallel-size=4", "--length=8193", "--json").stdout)
    assert (plan["dtype"], plan["staging_bytes"] >> 20) == ("bfloat16", 63)
    assert plan["weight_bytes"] == pytest.approx(116.8e9 * 2 / 4, rel=0.001)
    assert plan["lengths"][0]["transfer_bytes"] == 18 * (8192 + 128) * 2 * 8 * 64 * 2


@pytest.fixture(scope="module")
def chatting(tiny, tmp_path_factory):
    folder = edited_copy(tiny("gpt-oss"), tmp_path_factory.mktemp("channels") / "model")
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": MARKERS})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    with scripted_service(str(folder)) as service:
        yield service


def chat(service, script, **fields):
    """The reasoning, the content, the calls and the finish, which a stream must agree on."""
    service.worker.script = script
    fields = {"model": service.model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 150} | fields
    [whole] = service.client.chat.completions.create(**fields).choices
    chunks = [chunk.choices[0] for chunk in service.client.chat.completions.create(**fields, stream=True)]
    reasoning, content = getattr(whole.message, "reasoning_content", ""), whole.message.content or ""
    calls = [(call.function.name, call.function.arguments) for call in whole.message.tool_calls or []]
    assert "".join(getattr(chunk.delta, "reasoning", "") for chunk in chunks) == reasoning
    assert "".join(chunk.delta.content or "" for chunk in chunks) == content
    streamed = [call.function.arguments for chunk in chunks for call in chunk.delta.tool_calls or []]
    assert "".join(streamed) == "".join(arguments for _, arguments in calls)
    assert chunks[-1].finish_reason == whole.finish_reason
    return reasoning, content, calls, whole.finish_reason


@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        (f"{THOUGHT}<|channel|>final<|message|>Yes é", {}, ("Hm, é. Stop?", "Yes é", [], "stop")),
        (f"{THOUGHT}<|channel|>final<|message|>A Stop B", {"stop": "Stop"}, ("Hm, é. Stop?", "A ", [], "stop")),
        (THOUGHT, {"max_tokens": 12}, ("Hm", "", [], "length")),
        (THOUGHT, {"max_tokens": 4}, ("", "", [], "length")),
        ("No format", {}, ("", "No format", [], "stop")),
        (
            f'{THOUGHT}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{{"a": 1}}',
            {"tools": TOOLS},
            ("Hm, é. Stop?", "", [("weather", '{"a": 1}')], "tool_calls"),
        ),
        (
            " to=functions.weather<|channel|>commentary json<|message|>{}",
            {"tools": TOOLS},
            ("", "", [("weather", "{}")], "tool_calls"),
        ),
    ],
)
def test_reasoning_stays_apart_from_content(chatting, script, fields, expected):
    assert chat(chatting, script, **fields) == expected


def test_json_starts_in_the_final_channel_and_the_template_gets_effort_and_reasoning(chatting):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    messages = [{"role": "assistant", "reasoning_content": "Ask.", "tool_calls": [call]}]
    fields = {"response_format": {"type": "json_object"}, "reasoning_effort": "high", "messages": messages}
    assert chat(chatting, "{}", **fields) == ("", "{}", [], "stop")
    prompt = chatting.worker.tokenizer.decode(memoryview(chatting.worker.requests[-1].prompt).cast("i").tolist())
    assert (
        prompt == "Reasoning: high<|start|>assistant<|message|>Ask.<|end|><|start|>assistant<|channel|>final<|message|>"
    )
