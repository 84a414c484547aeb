"""Chats with DeepSeek V3.2 and V4, Kimi, GLM-5 and MiniMax, each in a folder with the kinds of files that it ships."""

import json
import shutil

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from support.chats import result, tool, user
from support.kimi_tokenizers import save_kimi_tokenizer, train_ranks
from support.reciting import small_tokenizer
from support.replies import CALLS, NOW, OSLO, dsml
from support.scripted import scripted_service
from support.servers import TINY, served
from support.templates import markers_in, template_file, template_of
from transom.proto.tokens import token_buffer
from transom.services.models.config import read_spec
from transom.services.router.options import RouterOptions
from transom.services.router.server import load_served_model
from transom.services.router.text.templates import Chat

pytestmark = pytest.mark.wide

VOCAB = 640
DEEPSEEK_EOS = "<\uff5cend▁of▁sentence\uff5c>"
# Each model's template and end token, and what it writes from the end of a thought to the end of its calls.
MODELS = {
    "deepseek-v3.2": ("deepseek_v32", DEEPSEEK_EOS, "</think>Wait.\n\n" + CALLS["deepseek-v3.2"]),
    "deepseek-v4": ("deepseek_v4", DEEPSEEK_EOS, "</think>Wait.\n\n" + CALLS["deepseek-v4"]),
    "glm-5": ("glm4.7", "<|observation|>", "</think>Wait." + CALLS["glm-4.7"]),
    "kimi": ("kimi-k2.5", "[EOS]", "</think>Wait." + CALLS["kimi"]),
    "minimax": ("minimax-m2", "[e~[", "\n</think>\n\nWait.\n" + CALLS["minimax"]),
}
TOOLS = [tool("weather", "Tells it", city={"type": "string"}, days={"type": "integer"}), tool("now")]


@pytest.fixture
def published(tiny, tmp_path):
    def make(name):
        folder = shutil.copytree(tiny(name, vocab_size=VOCAB), tmp_path / name)
        (folder / "chat_template.jinja").unlink()
        family, eos, reply = MODELS[name]
        template = template_of(family)
        if name == "kimi":
            eos_id = save_kimi_tokenizer(folder, train_ranks([reply], 300)).encode_single_token(eos)
        else:
            own_template = None if name.startswith("deepseek") else template
            tokenizer = small_tokenizer([reply, template], own_template, eos, markers_in(template))
            tokenizer.save_pretrained(folder)
            eos_id = tokenizer.eos_token_id
        config = json.loads((folder / "config.json").read_text())
        for section in (config, config.get("text_config", {})):
            section |= {"eos_token_id": eos_id, "max_position_embeddings": 4096}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "generation_config.json").unlink()
        return folder

    return make


def chat(service, messages, **fields):
    """Return the reply, which a stream must agree on."""
    fields = {"model": service.model, "messages": messages, "temperature": 0, "max_tokens": 200} | fields
    [whole] = service.client.chat.completions.create(**fields).choices
    state = ChatCompletionStreamState()
    for chunk in service.client.chat.completions.create(**fields, stream=True):
        state.handle_chunk(chunk)
    assert summary(state.current_completion_snapshot.choices[0]) == summary(whole)
    return whole


def summary(choice):
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
    return getattr(choice.message, "reasoning_content", ""), choice.message.content or "", calls, choice.finish_reason


@pytest.mark.parametrize("name", MODELS)
def test_a_tool_loop_needs_no_flags_and_each_prompt_goes_on_from_the_last(published, name):
    with scripted_service(str(published(name))) as service:
        worker = service.worker

        def last_prompt():
            return worker.tokenizer.decode(token_buffer(worker.requests[-1].prompt).tolist())

        worker.script = "Look." + MODELS[name][2]
        messages = [user("Oslo?")]
        reply = chat(service, messages, tools=TOOLS, reasoning_effort="high")
        assert summary(reply) == ("Look.", "Wait.", [OSLO, NOW], "tool_calls")
        assert "Tells it" in last_prompt()
        generated = last_prompt() + worker.script

        worker.script = "Wet.</think>Take a coat."
        messages += [reply.message.model_dump(), *(result(call.id, "Drizzle") for call in reply.message.tool_calls)]
        reply = chat(service, messages, tools=TOOLS, reasoning_effort="high")
        assert summary(reply) == ("Wet.", "Take a coat.", [], "stop")
        assert last_prompt().startswith(generated) and last_prompt().count("Drizzle") == 2


def assert_forced_call(service):
    """Whatever its random weights would say, a worker's grammar leads it through a call."""
    dial = tool("dial", code={"enum": ["007", "北京"]}, loud={"type": "boolean"})
    dial["function"]["parameters"]["additionalProperties"] = False
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
    reasoning, content, [(name, text)], finish = summary(chat(service, [user("你好")], tools=[dial], **fields))
    assert (reasoning, content, name, finish) == ("", "", "dial", "tool_calls")
    arguments = json.loads(text)
    assert arguments["code"] in ("007", "北京") and isinstance(arguments["loud"], bool)


def test_deepseek_is_held_to_a_call_in_dsml(published):
    with served(published("deepseek-v3.2"), *TINY, "--kv-cache-size=16MiB", "--backend=torch") as service:
        assert service.http.post("/tokenize", json={"prompt": dsml("|")}).json()["count"] == 1
        assert_forced_call(service)


def test_kimi_is_held_to_a_call_without_a_tokenizer_json_and_takes_no_images(published):
    with served(published("kimi"), *TINY, "--backend=torch") as service:
        assert_forced_call(service)
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        with pytest.raises(openai.BadRequestError, match="kimi_k25, is served with text only"):
            chat(service, [user([image])])


def test_a_built_in_template_yields_to_the_checkpoints_own_and_to_the_flag(published):
    folder = published("deepseek-v3.2")

    def prompt(**options):
        model = load_served_model(folder, read_spec(folder), "m", 999, RouterOptions(**options))
        return model.chat_templates.render(Chat([user("Hi")]))

    assert prompt().endswith("</think>")
    assert "<|im_start|>" in prompt(chat_template=template_file("chatml"))
    (folder / "chat_template.jinja").write_text(template_of("gemma2"))
    assert "<start_of_turn>" in prompt()
