"""A model's format is found by what its template does, unless the flags name one."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from support.templates import FAMILIES, template_of
from transom import TransomError
from transom.services.router.text.formats import ReplyFormat, detect_format, families, harmony

THINK = families.THINK_TAGS
DETECTED = {
    "chatml": (None, families.HERMES),
    "deepseek-r1": (THINK, families.DEEPSEEK_V3),
    "deepseek-v3.1": (THINK, families.DEEPSEEK_V31),
    "deepseek_v32": (THINK, families.DEEPSEEK_V32),
    "deepseek_v4": (THINK, families.DEEPSEEK_V4),
    "gemma2": (None, families.HERMES),
    "gemma3": (None, families.HERMES),
    "gemma4": (families.GEMMA_THOUGHT, families.GEMMA),
    "glm4.6": (THINK, families.GLM),
    "glm4.7": (THINK, families.GLM),
    "gpt-oss": (harmony.THOUGHT, harmony.CALLS),
    "kimi-k2": (None, families.KIMI),
    "kimi-k2.5": (THINK, families.KIMI),
    "llama3": (None, families.LLAMA),
    "llama4": (None, families.LLAMA),
    "llama4-pythonic": (None, families.PYTHONIC),
    "minimax-m2": (THINK, families.MINIMAX),
    "ministral": (families.MISTRAL_THOUGHT, families.MISTRAL),
    "mistral-nemo": (None, families.MISTRAL_LIST),
    "mistral-small": (None, families.MISTRAL_WITH_IDS),
    "nemotron": (THINK, families.QWEN_XML),
    "nemotron-v2": (THINK, families.NEMOTRON),
    "qwen3": (THINK, families.HERMES),
    "qwen3-coder": (None, families.QWEN_XML),
    "qwen3.5": (THINK, families.QWEN_XML),
}


def detected(template, *flags):
    def render(messages, tools, **variables):
        variables |= {"bos_token": "<s>", "eos_token": "</s>"}
        [text], _ = render_jinja_template([messages], tools, chat_template=template, **variables)
        return text

    return detect_format(render, *flags)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_template_gives_its_format(family):
    assert detected(template_of(family)) == ReplyFormat(*DETECTED[family])


def test_markers_count_only_if_the_template_acts_on_them():
    mentioning = "{# <think> [TOOL_CALLS] <|channel|> #}{% for m in messages %}{{ m.content }}{% endfor %}"
    assert detected(mentioning) == ReplyFormat(None, families.HERMES)
    assert detected(mentioning.replace("m.content", "m.content.split('</think>')[-1]")).thought == THINK


@pytest.mark.parametrize(
    ("family", "flags", "expected"),
    [
        ("chatml", ("deepseek_r1", "llama3_json"), ReplyFormat(THINK, families.LLAMA)),
        ("chatml", ("auto", "mistral"), ReplyFormat(None, families.MISTRAL)),
        ("mistral-nemo", ("auto", "mistral"), ReplyFormat(None, families.MISTRAL_LIST)),
        ("qwen3", ("none", "auto"), ReplyFormat(THINK, families.HERMES, splits_thought=False)),
        ("chatml", ("auto", "openai"), ReplyFormat(harmony.THOUGHT, harmony.CALLS)),
        ("chatml", ("openai_gptoss", "auto"), ReplyFormat(harmony.THOUGHT, harmony.CALLS)),
    ],
)
def test_the_flags_overrule_the_template(family, flags, expected):
    assert detected(template_of(family), *flags) == expected


def test_harmony_does_not_mix_with_another_format():
    with pytest.raises(TransomError, match="--tool-call-parser hermes"):
        detected(template_of("gpt-oss"), "auto", "hermes")
