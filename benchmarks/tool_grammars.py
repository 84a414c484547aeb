"""What the grammar of an agent's tools costs a worker: to compile, to keep, and for each token.

It runs real grammar processes, with SmolLM2's tokenizer and without a model:

    PYTHONPATH=tests python benchmarks/tool_grammars.py
"""

import asyncio
import json
import statistics
import time
from contextlib import closing
from pathlib import Path

import psutil

from support.checkpoints import SMOLLM
from transom.proto.tokens import token_buffer
from transom.services.generation.grammars.launcher import Launcher
from transom.services.generation.grammars.pool import GrammarPool
from transom.services.models.config import read_stop_tokens
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.router.pipeline.output import Function, OutputWishes, plan_output
from transom.services.router.text.formats import ReplyFormat, families
from transom.services.router.text.tokenizer import Tokenizer

VOCAB_SIZE = 49152
REPLIES = 64
KINDS_OF_AGENT = 48
PROSE = "Let me look at the file first, and then decide what to change in it. " * 10
CODE = Path(__file__).read_text()[:1500]


def tool(name, number):
    """Seven described parameters, in about 1.5 kB."""
    options = {"force": {"type": "boolean"}, f"label_{number}": {"type": "string", "maxLength": 200}}
    properties = {
        "path": {"type": "string"},
        "content": {"type": "string"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "options": {"type": "object", "properties": options},
        f"limit_{number}": {"type": "integer", "minimum": 1, "maximum": 100 + number},
        f"mode_{number}": {"type": "string", "enum": ["read", "append", f"write_{number}"]},
        f"since_{number}": {"anyOf": [{"type": "string", "format": "date-time"}, {"type": "null"}]},
    }
    described = {key: schema | {"description": PROSE[:140]} for key, schema in properties.items()}
    return Function(f"{name}_{number}", {"type": "object", "properties": described, "required": ["path"]})


class Bench:
    def __init__(self, folder, pool):
        self._pool = pool
        self._tokenizer = Tokenizer(folder)
        self._end_tokens = read_stop_tokens(folder)

    def grammar(self, tool_count, name="tool"):
        wishes = OutputWishes([tool(name, number) for number in range(tool_count)])
        return plan_output(wishes, ReplyFormat(None, families.HERMES), "", self._tokenizer, self._end_tokens).grammar

    async def seconds_to_first_mask(self, grammar):
        began = time.perf_counter()
        with closing(self._pool.open(grammar, token_buffer([]))) as matcher:
            await matcher.until_ready()
        return time.perf_counter() - began

    async def steps(self, grammar):
        """Take many replies through some prose and a call. Returns the time that each step waits for its masks."""
        call = {"name": "tool_7", "arguments": {"path": "a/b.py", "content": CODE}}
        tokens = self._tokenizer.encode(f"{PROSE}<tool_call>\n{json.dumps(call)}\n</tool_call>", False)
        matchers = [self._pool.open(grammar, token_buffer([])) for _ in range(REPLIES)]
        seconds = []
        for token in tokens:
            began = time.perf_counter()
            for matcher in matchers:
                await matcher.until_ready()
                assert matcher.allowed(1)[0][token // 8] >> token % 8 & 1
                matcher.advance(token)
            seconds.append(time.perf_counter() - began)
        for matcher in matchers:
            matcher.close()
        return seconds


def own_mib_of_newest_process():
    newest = max(psutil.Process().children(recursive=True), key=psutil.Process.create_time)
    return newest.memory_full_info().uss / 2**20


async def measure(bench):
    print(f"the first grammar of a worker: {await bench.seconds_to_first_mask(bench.grammar(1)):.1f} s")
    for tool_count in (10, 30, 100):
        began = time.process_time()
        grammar = bench.grammar(tool_count)
        writing = time.process_time() - began
        first, later = [await bench.seconds_to_first_mask(grammar) for _ in range(2)]
        mib = own_mib_of_newest_process()
        steps = await bench.steps(grammar)
        print(
            f"{tool_count} tools, {len(grammar) >> 10} KiB: the router writes it in {writing * 1e3:.0f} ms;"
            f" first turn {first * 1e3:.0f} ms, later turns {later * 1e3:.1f} ms; {mib:.0f} MiB;"
            f" masks of {REPLIES} replies: median {statistics.median(steps) * 1e3:.1f} ms,"
            f" most {max(steps) * 1e3:.0f} ms"
        )

    grammars = [bench.grammar(30, f"agent{kind}") for kind in range(KINDS_OF_AGENT)]
    for turn in ("first", "second"):
        waits = [await bench.seconds_to_first_mask(grammar) for grammar in grammars]
        print(f"{KINDS_OF_AGENT} kinds of agent with 30 tools, {turn} turn: {statistics.median(waits) * 1e3:.1f} ms")


async def main():
    folder = find_checkpoint(SMOLLM, None).folder
    with closing(Launcher(folder, read_stop_tokens(folder))) as launcher:
        await measure(Bench(folder, GrammarPool(launcher, VOCAB_SIZE)))


if __name__ == "__main__":
    asyncio.run(main())
