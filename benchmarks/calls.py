"""What tool calls cost: writing and compiling their grammar, and its masks."""

import gc
import inspect
import textwrap
import time

from support.replies import FORMATS, Rig, thought_of, tokenizers
from transom.services.router.pipeline.output import Function
from transom.services.router.text.formats import Call

PROSE = "It may rain today, so the weather in Oslo is worth a look before we go.\n" * 50
CODE = inspect.getsource(textwrap)[:4000]
HTML = '<div class="row"><p>Some text here</p></div>\n' * 50


def calls(setup):
    """Processor time on one thread, with SmolLM2's vocabulary of 49,152 tokens."""
    tokenizers("added")
    for family in ("hermes", "qwen-xml", "gemma"):
        for count in (1, 32, 512):
            functions = [_function(index) for index in range(count)]
            writing, rig = _timed(Rig, family, "added", functions=functions)
            compiling, _ = _timed(rig.matcher)
            texts = {"prose": thought_of(family, PROSE) + PROSE}
            for name, text in (("code", CODE), ("HTML", HTML)):
                texts[name] = FORMATS[family].calls.write([Call("tool_0", {"text": text})])
            masks = ", ".join(f"{_mask_seconds(rig, text) * 1e6:.0f} in {name}" for name, text in texts.items())
            print(
                f"{family}, {count} tools: written in {writing * 1e3:.0f} ms, compiled in {compiling * 1e3:.0f} ms; "
                f"microseconds a mask: {masks}"
            )


def _function(index):
    properties = {
        "text": {"type": "string"},
        f"count_{index}": {"type": "integer"},
        "mode": {"enum": ["read", "write"]},
        "tags": {"type": "array", "items": {"type": "string"}},
    }
    return Function(f"tool_{index}", {"properties": properties, "required": ["text"]})


def _mask_seconds(rig, text):
    matcher = rig.matcher()
    tokens = rig.tokens(text)
    started_at = time.process_time()
    for token in tokens:
        assert matcher.consume_token(token)
        matcher.compute_bitmask()
    return (time.process_time() - started_at) / len(tokens)


def _timed(function, *arguments, **options):
    gc.collect()  # or a pause for earlier garbage lands on one row
    started_at = time.process_time()
    result = function(*arguments, **options)
    return time.process_time() - started_at, result
