"""The formats that are known. To add one, describe it and name it in a table. The names are vLLM's."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

from dataclasses import replace

from transom.services.router.text.formats import harmony
from transom.services.router.text.formats.arguments import PythonArguments, QuotedArguments, TaggedArguments
from transom.services.router.text.formats.calls import CallFormat
from transom.services.router.text.formats.thoughts import ThoughtFormat

THINK_TAGS = ThoughtFormat("<think>", "</think>", padding="\n")
MISTRAL_THOUGHT = ThoughtFormat("[THINK]", "[/THINK]")
GEMMA_THOUGHT = ThoughtFormat("<|channel>thought", "<channel|>", padding="\n")

HERMES = CallFormat(
    '<tool_call>\n{"name": "$name", "arguments": $arguments}\n</tool_call>',
    separator="\n",
    lead="\n",
)
QWEN_XML = CallFormat(
    "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
    TaggedArguments("<parameter=", ">", "</parameter>", padding="\n"),
    separator="\n",
    # After a sentence of its own, Qwen3-Coder often forgets the first tag.
    variants=("<function=$name>\n$arguments</function>\n</tool_call>",),
    lead="\n\n",
)
GLM = CallFormat(
    "<tool_call>$name\n$arguments</tool_call>",
    TaggedArguments("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
    separator="\n",
    lead="\n",
)
MINIMAX = CallFormat(
    '<invoke name="$name">\n$arguments</invoke>',
    TaggedArguments('<parameter name="', '">', "</parameter>"),
    opening="<minimax:tool_call>\n",
    separator="\n",
    closing="\n</minimax:tool_call>",
    lead="\n",
)
KIMI = CallFormat(
    "<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
    opening="<|tool_calls_section_begin|>",
    closing="<|tool_calls_section_end|>",
)
DEEPSEEK_V3 = CallFormat(
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
    opening="<｜tool▁calls▁begin｜>",
    separator="\n",
    closing="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V31 = CallFormat(
    "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
    opening="<｜tool▁calls▁begin｜>",
    closing="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V32 = CallFormat(
    '<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>',
    TaggedArguments(
        '<｜DSML｜parameter name="', '" string="true">', "</｜DSML｜parameter>", before_json='" string="false">'
    ),
    opening="<｜DSML｜function_calls>\n",
    separator="\n",
    closing="\n</｜DSML｜function_calls>",
    # A call without arguments has an empty line in their place.
    variants=('<｜DSML｜invoke name="$name">\n$arguments\n</｜DSML｜invoke>',),
    lead="\n\n",
)
DEEPSEEK_V4 = replace(DEEPSEEK_V32, opening="<｜DSML｜tool_calls>\n", closing="\n</｜DSML｜tool_calls>")
NEMOTRON = CallFormat(
    '{"name": "$name", "arguments": $arguments}',
    opening="<TOOLCALL>[",
    separator=", ",
    closing="]</TOOLCALL>",
    lead="\n",
)
_LLAMA_4_WRAPPERS = ("<|python_start|>", "<|python_end|>")
LLAMA = CallFormat(
    '{"name": "$name", "parameters": $arguments}',
    separator="; ",
    variants=(
        '{"type": "function", "name": "$name", "parameters": $arguments}',
        '<|python_tag|>{"name": "$name", "parameters": $arguments}',
        '<|python_tag|>{"type": "function", "name": "$name", "parameters": $arguments}',
    ),
    lead="\n\n",
    wrappers=_LLAMA_4_WRAPPERS,
)
PYTHONIC = CallFormat(
    "$name($arguments)",
    PythonArguments(),
    opening="[",
    separator=", ",
    closing="]",
    wrappers=_LLAMA_4_WRAPPERS,
)
MISTRAL = CallFormat("[TOOL_CALLS]$name[ARGS]$arguments")
MISTRAL_WITH_IDS = CallFormat("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments", variants=(MISTRAL.call,))
MISTRAL_LIST = CallFormat(
    '{"name": "$name", "arguments": $arguments, "id": "$id"}',
    opening="[TOOL_CALLS][",
    separator=", ",
    closing="]",
    variants=('{"name": "$name", "arguments": $arguments}',),
)
GEMMA = CallFormat(
    "<|tool_call>call:$name$arguments<tool_call|>",
    QuotedArguments('<|"|>'),
    end_of_turn="<|tool_response>",
)

THOUGHT_FORMATS = {
    "deepseek_r1": THINK_TAGS,
    "deepseek_v3": THINK_TAGS,
    "deepseek_v4": THINK_TAGS,
    "gemma4": GEMMA_THOUGHT,
    "glm45": THINK_TAGS,
    "glm47": THINK_TAGS,
    "kimi_k2": THINK_TAGS,
    "minimax_m2": THINK_TAGS,
    "mistral": MISTRAL_THOUGHT,
    "nemotron_v3": THINK_TAGS,
    "openai_gptoss": harmony.THOUGHT,
    "qwen3": THINK_TAGS,
}
# Where a name stands for several formats, the template picks one, or else the first is taken.
CALL_FORMATS = {
    "deepseek_v3": [DEEPSEEK_V3],
    "deepseek_v31": [DEEPSEEK_V31],
    "deepseek_v32": [DEEPSEEK_V32],
    "deepseek_v4": [DEEPSEEK_V4],
    "gemma4": [GEMMA],
    "glm45": [GLM],
    "glm47": [GLM],
    "hermes": [HERMES],
    "kimi_k2": [KIMI],
    "llama3_json": [LLAMA],
    "llama4_json": [LLAMA],
    "llama4_pythonic": [PYTHONIC],
    "minimax_m2": [MINIMAX],
    "mistral": [MISTRAL, MISTRAL_WITH_IDS, MISTRAL_LIST],
    "nemotron_json": [NEMOTRON],
    "openai": [harmony.CALLS],
    "pythonic": [PYTHONIC],
    "qwen3_coder": [QWEN_XML],
    "qwen3_xml": [QWEN_XML],
}

REASONING_PARSERS = ("auto", "none", *THOUGHT_FORMATS)
TOOL_CALL_PARSERS = ("auto", *CALL_FORMATS)
