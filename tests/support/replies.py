"""Replies in every format, and a rig that reads and constrains them as the router and a worker do, in process."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from llguidance import LLTokenizer
from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from support.checkpoints import SMOLLM
from support.templates import FAMILIES, markers_in, template_of
from transom.proto.generate import Sampling, Token
from transom.proto.prompt import Prompt
from transom.proto.tokens import token_buffer
from transom.services.generation.grammars.host import compile_grammar
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.router.pipeline.output import Function, OutputWishes, plan_output
from transom.services.router.pipeline.postprocess import Postprocessor
from transom.services.router.pipeline.request import PreprocessedRequest, PromptJob, ReplyOptions
from transom.services.router.text.formats import ReplyFormat, families, harmony
from transom.services.router.text.parsers.tool_calls import merge_call_deltas
from transom.services.router.text.tokenizer import Tokenizer

EOS = "<|im_end|>"
KINDS = ["special", "added", "text"]
"""What a format's markers are to a tokenizer."""

WEATHER = Function(
    "weather",
    {"properties": {"city": {"type": "string"}, "days": {"type": "integer", "maximum": 9}}, "required": ["city"]},
)
FUNCTIONS = [WEATHER, Function("now")]
OSLO = ("weather", '{"city": "Øslo", "days": 3}')
NOW = ("now", "{}")

FORMATS = {
    "hermes": ReplyFormat(families.THINK_TAGS, families.HERMES),
    "qwen-xml": ReplyFormat(families.THINK_TAGS, families.QWEN_XML),
    "glm-4.6": ReplyFormat(families.THINK_TAGS, families.GLM),
    "glm-4.7": ReplyFormat(families.THINK_TAGS, families.GLM),
    "minimax": ReplyFormat(families.THINK_TAGS, families.MINIMAX),
    "kimi": ReplyFormat(families.THINK_TAGS, families.KIMI),
    "deepseek-v3": ReplyFormat(families.THINK_TAGS, families.DEEPSEEK_V3),
    "deepseek-v3.1": ReplyFormat(families.THINK_TAGS, families.DEEPSEEK_V31),
    "deepseek-v3.2": ReplyFormat(families.THINK_TAGS, families.DEEPSEEK_V32),
    "deepseek-v4": ReplyFormat(families.THINK_TAGS, families.DEEPSEEK_V4),
    "llama": ReplyFormat(None, families.LLAMA),
    "llama4-json": ReplyFormat(None, families.LLAMA),
    "pythonic": ReplyFormat(None, families.PYTHONIC),
    "pythonic-wrapped": ReplyFormat(None, families.PYTHONIC),
    "nemotron": ReplyFormat(families.THINK_TAGS, families.NEMOTRON),
    "mistral": ReplyFormat(families.MISTRAL_THOUGHT, families.MISTRAL),
    "mistral-ids": ReplyFormat(None, families.MISTRAL_WITH_IDS),
    "mistral-list": ReplyFormat(None, families.MISTRAL_LIST),
    "gemma": ReplyFormat(families.GEMMA_THOUGHT, families.GEMMA),
    "harmony": ReplyFormat(harmony.THOUGHT, harmony.CALLS),
}


# Without those that are only another spelling of the same calls.
DISTINCT_FORMATS = [family for family in FORMATS if family not in ("deepseek-v3.2", "llama4-json", "pythonic-wrapped")]


def _deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


def dsml(text):
    """Spell out DeepSeek's token, for which `text` has a bar."""
    return text.replace("|", "\uff5cDSML\uff5c")


_INVOKES = (
    '<|invoke name="weather">\n<|parameter name="city" string="true">Øslo</|parameter>\n'
    '<|parameter name="days" string="false">3</|parameter>\n</|invoke>\n<|invoke name="now">\n\n</|invoke>'
)

# How each family's models write the calls OSLO and NOW. These are spelled out, so that they check the descriptions.
CALLS = {
    "hermes": '<tool_call>\n{"name": "weather", "arguments": {"city": "Øslo", "days": 3}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    "qwen-xml": "<tool_call>\n<function=weather>\n<parameter=city>\nØslo\n</parameter>\n<parameter=days>\n3\n"
    "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "glm-4.6": "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Øslo</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>3</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>",
    "glm-4.7": "<tool_call>weather<arg_key>city</arg_key><arg_value>Øslo</arg_value><arg_key>days</arg_key>"
    "<arg_value>3</arg_value></tool_call><tool_call>now</tool_call>",
    "minimax": '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Øslo</parameter>\n'
    '<parameter name="days">3</parameter>\n</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>"
    '{"city": "Øslo", "days": 3}<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}'
    "<|tool_call_end|><|tool_calls_section_end|>",
    "deepseek-v3": _deepseek(
        '<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>weather\n```json\n{"city": "Øslo", "days": 3}\n```'
        "<|tool_call_end|>\n<|tool_call_begin|>function<|tool_sep|>now\n```json\n{}\n```<|tool_call_end|>"
        "<|tool_calls_end|>"
    ),
    "deepseek-v3.1": _deepseek(
        '<|tool_calls_begin|><|tool_call_begin|>weather<|tool_sep|>{"city": "Øslo", "days": 3}<|tool_call_end|>'
        "<|tool_call_begin|>now<|tool_sep|>{}<|tool_call_end|><|tool_calls_end|>"
    ),
    "deepseek-v3.2": dsml(f"<|function_calls>\n{_INVOKES}\n</|function_calls>"),
    "deepseek-v4": dsml(f"<|tool_calls>\n{_INVOKES}\n</|tool_calls>"),
    "llama": '<|python_tag|>{"name": "weather", "parameters": {"city": "Øslo", "days": 3}}; '
    '{"type": "function", "name": "now", "parameters": {}}',
    "llama4-json": '<|python_start|><|python_end|>{"name": "weather", "parameters": {"city": "Øslo", "days": 3}}'
    '{"name": "now", "parameters": {}}',
    "pythonic": '[weather(city="Øslo", days=3), now()]',
    "pythonic-wrapped": "<|python_start|>[weather(city='Øslo', days=3), now()]<|python_end|>",
    "nemotron": '<TOOLCALL>[{"name": "weather", "arguments": {"city": "Øslo", "days": 3}}, '
    '{"name": "now", "arguments": {}}]</TOOLCALL>',
    "mistral": '[TOOL_CALLS]weather[ARGS]{"city": "Øslo", "days": 3}[TOOL_CALLS]now[ARGS]{}',
    "mistral-ids": '[TOOL_CALLS]weather[CALL_ID]abcDEFghi[ARGS]{"city": "Øslo", "days": 3}[TOOL_CALLS]now[ARGS]{}',
    "mistral-list": '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Øslo", "days": 3}, "id": "abcDEFghi"}, '
    '{"name": "now", "arguments": {}}]',
    "gemma": '<|tool_call>call:weather{city:<|"|>Øslo<|"|>,days:3}<tool_call|><|tool_call>call:now{}<tool_call|>'
    "<|tool_response>",
    "harmony": '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Øslo", "days": 3}'
    "<|call|>",
}


def calls_of(family):
    """What `CALLS` has for a family. In harmony a call ends the turn."""
    return [OSLO] if family == "harmony" else [OSLO, NOW]


def thought_of(family, thought):
    """A thought as a family's models write it, or nothing if they do not think."""
    written = FORMATS[family].thought
    return written.write(thought) + 2 * written.padding if written else ""


def answer_of(family, content):
    return harmony.FINAL_HEADER + content if family == "harmony" else content


class Reply(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: list = []  # noqa: RUF012 (a tuple's default, which nothing changes)
    finish: str = "stop"

    @property
    def arguments(self):
        [(_, arguments)] = self.calls
        return json.loads(arguments)


@cache
def tokenizers(kind):
    """SmolLM2's tokenizer with all the formats' markers: the router's view of it, and llguidance's."""
    backend = Backend.from_file(str(find_checkpoint(SMOLLM, None).folder / "tokenizer.json"))
    markers = markers_in(" ".join([*map(template_of, FAMILIES), *CALLS.values(), *harmony.MARKERS]))
    if kind != "text":
        backend.add_tokens([AddedToken(marker, special=kind == "special", normalized=False) for marker in markers])
    backend.add_special_tokens([EOS])
    with TemporaryDirectory() as folder:
        backend.save(f"{folder}/tokenizer.json", pretty=False)
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS}
        Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
        tokenizer = Tokenizer(Path(folder))
    return tokenizer, LLTokenizer(backend.to_str(), eos_token=tokenizer.eos_token)


class Rig:
    """One request to a model of some format. `wishes` are those of `OutputWishes`."""

    def __init__(self, reply_format, kind="special", prompt="Hi", continued=None, other_end=None, **wishes):
        """`other_end` is a token that ends replies too, though a worker's llguidance does not know it."""
        self.tokenizer, self._vocabulary = tokenizers(kind)
        self._wishes = OutputWishes(**wishes)
        reply_format = FORMATS.get(reply_format, reply_format)
        end_tokens = self.tokens(EOS + (other_end or ""))
        self.plan = plan_output(self._wishes, reply_format, prompt, self.tokenizer, end_tokens, continued)
        self._compiled = None

    def tokens(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else text

    def deltas(self, text, stop=()):
        """The deltas of a reply with this text or these tokens. Unless it ends in EOS, it was cut short."""
        job = PromptJob(Prompt(token_buffer([100]), b""), Sampling(seed=0), None, 1, False)
        options = {"new_parser": self.plan.new_parser, "skip_special_tokens": self._wishes.skip_special_tokens}
        request = PreprocessedRequest([job], 1, stop, False, 0, ReplyOptions(), **options)
        postprocessor = Postprocessor(0, request, job, self.tokenizer)
        *tokens, last = self.tokens(text)
        outputs = [Token(id=token, logprob=0) for token in tokens]
        outputs.append(Token(id=last, logprob=0, finish="stop" if last == self.tokenizer.eos_token else "length"))
        deltas = []
        for output in outputs:
            deltas.append(postprocessor.add(output))
            if deltas[-1].finish:
                return deltas

    def read(self, text, stop=()):
        deltas = self.deltas(text, stop)
        calls = merge_call_deltas(call for delta in deltas for call in delta.calls)
        return Reply(
            "".join(delta.reasoning for delta in deltas),
            "".join(delta.text for delta in deltas),
            [(call.name, call.arguments) for call in calls],
            deltas[-1].finish,
        )

    def matcher(self):
        if self._compiled is None:
            self._compiled, _ = compile_grammar(self._vocabulary, self.plan.grammar)
            assert not self._compiled.is_error(), self._compiled.get_error()
        return self._compiled.deep_copy()

    def refused(self, text):
        """The text from the first token on that a worker's mask would not allow, which is "" if there is none."""
        matcher = self.matcher()
        tokens = self.tokens(text)
        for place, token in enumerate(tokens):
            if not matcher.compute_bitmask()[token // 8] & (1 << token % 8):
                assert not matcher.is_error(), matcher.get_error()
                return self.tokenizer.decode_with_special_tokens(tokens[place:])
            assert matcher.consume_token(token)
        return ""

    def random_reply(self, rng):
        """The tokens of a model that picks any that the grammar allows, as far as EOS."""
        matcher = self.matcher()
        tokens = []
        while self.tokenizer.eos_token not in tokens[-1:]:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert not matcher.is_error(), matcher.get_error()
            may_end = mask[self.tokenizer.eos_token] and rng.random() < 0.5
            tokens.append(self.tokenizer.eos_token if may_end else int(rng.choice(np.flatnonzero(mask))))
            matcher.consume_token(tokens[-1])
        return tokens

    def generate(self, text):
        """The reply of a model that writes this text and then EOS, all of which the grammar must allow."""
        if self.plan.grammar:
            assert self.refused(text + EOS) == ""
        return self.read(text + EOS)
