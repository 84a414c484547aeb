"""Pairs of parallel layouts, and what real workers of each pair must do. Tests run them on gloo, gpu-check on NCCL."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from support.checkpoints import random_prompt
from support.reference import Answer, assert_right
from support.rounded_twins import rounded_twin
from support.servers import metrics, started_apart
from transom.services.cli.plan.figures import make_plan
from transom.services.engine.options import WorkerOptions
from transom.services.server.options import ServerOptions

_OPTIONS = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "cp": "context_parallel_size",
    "dp": "data_parallel_size",
    "ep": "enable_expert_parallel",
    "layers": "pipeline_layer_partition",
    "block": "tokens_per_block",
}
_FOR_BOTH = {"dtype": "float32", "kv_cache_size": "2MiB", "max_num_tokens": 32, "max_batch_size": 4}


class LayoutPair(NamedTuple):
    """A tiny model by its name, and each side's layout in a few letters, such as "pp=3 layers=1,3,2 ep"."""

    model: str
    context: str
    generation: str
    quantization: str | None = None

    def __str__(self):
        model = f"{self.model} in {self.quantization}" if self.quantization else self.model
        return f"{model}: {self.context} to {self.generation}"

    def settings(self, role):
        words = (word.partition("=") for word in getattr(self, role).split())
        settings = _FOR_BOTH | {"tokens_per_block": 8} | {_OPTIONS[name]: value or True for name, _, value in words}
        return settings | ({"quantization": self.quantization} if self.quantization else {})

    def options(self, role):
        return WorkerOptions(**self.settings(role))

    def flags(self, role):
        named = ((name.replace("_", "-"), value) for name, value in self.settings(role).items())
        return [f"--{name}" if value is True else f"--{name}={value}" for name, value in named]


PAIRS = [
    LayoutPair("gemma3", "pp=3 layers=1,3,2", "tp=2 block=16"),
    LayoutPair("gemma3", "tp=2 block=16", "cp=2 block=4"),
    LayoutPair("gemma3", "dp=2", "pp=2 cp=2"),
    LayoutPair("gemma3", "pp=2 tp=2 block=4", "pp=3 layers=2,3,1"),
    LayoutPair("gpt-oss", "dp=2 ep", "cp=2 ep block=16"),
    LayoutPair("gpt-oss", "pp=2", "dp=2 tp=2 ep"),
    LayoutPair("gpt-oss", "tp=2 ep block=4", "cp=4 block=4", "fp8"),
    LayoutPair("deepseek-v3", "pp=3 block=16", "tp=2 cp=2"),
    LayoutPair("deepseek-v3", "pp=2 dp=2 ep", "dp=2 ep", "int8"),
    LayoutPair("qwen3.5", "pp=3 layers=2,1,1", "cp=2 block=16"),
    LayoutPair("qwen3.5", "tp=2", "pp=2 cp=2"),
    LayoutPair("nemotron-h", "pp=3", "dp=2 ep"),
    LayoutPair("gemma4", "pp=2", "pp=2 cp=2 block=16"),
    LayoutPair("glm-5", "pp=2 block=16", "cp=2 ep"),
    LayoutPair("deepseek-v4", "pp=2", "cp=2 ep block=16"),
]


@contextmanager
def started(pair, model, *options, role_options=None):
    """The pair's workers behind a router. `options` are for both, and `role_options` for one."""
    own = {role: [*pair.flags(role), *(role_options or {}).get(role, ())] for role in ("context", "generation")}
    with started_apart(model, *options, role_options=own) as service:
        yield service


def check_pair(pair, model, service, folder):
    """`model` is the pair's checkpoint, and `folder` is an empty one to work in."""
    reference = rounded_twin(model, folder / "twin", pair.quantization) if pair.quantization else model

    def ask(prompt):
        """Returns the answer, the tokens that the context worker reused, and the bytes that did not have to travel."""
        before = _bytes_received(service)
        reply = service.complete(prompt, logprobs=0)
        answer = Answer(reply.choices[0].token_ids, reply.choices[0].logprobs.token_logprobs)
        assert_right(reference, prompt, answer)
        saved_bytes = _planned_bytes(pair, model, len(prompt)) - (_bytes_received(service) - before)
        return answer, reply.usage.prompt_tokens_details.cached_tokens, saved_bytes

    # No other prompt begins with these ids.
    assert ask([260, 1, 2])[1:] == (0, 0)
    prompt = [261, *random_prompt(96)]
    answer, *reuse = ask(prompt)
    assert reuse == [0, 0]

    # The router may not have heard yet which replica has a turn. Of three turns, two meet on one replica.
    reuses = []
    for turn in range(2):
        prompt = prompt + answer.tokens + random_prompt(37, turn)
        answer, *reuse = ask(prompt)
        reuses.append(reuse)
    assert any(tokens > 64 for tokens, _ in reuses), "the context worker reused nothing"
    assert any(saved_bytes > 0 for _, saved_bytes in reuses), "the generation worker reused nothing"

    prompts = [random_prompt(length) for length in (2, 9, 26, 43, 150)]
    with ThreadPoolExecutor(len(prompts)) as threads:
        answers = list(threads.map(service.answer, prompts))
    for each, answer in zip(prompts, answers, strict=True):
        assert_right(reference, each, answer)
    assert service.failures() == 0
    service.assert_clean()


def _bytes_received(service):
    values = metrics(service.worker_url("generation"))
    return sum(value for key, value in values.items() if key[0] == "kv_transfer_bytes_total")


def _planned_bytes(pair, model, tokens):
    plan = make_plan(str(model), ServerOptions(), pair.options("context"), pair.options("generation"), (tokens,))
    [figures] = plan["lengths"]
    assert figures["transfer_bytes"] == sum(each["bytes"] for each in figures["pairs"])
    return figures["transfer_bytes"]
