"""What the real workers of a pair of layouts must do."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from support.checkpoints import random_prompt
from support.reference import Answer, assert_right
from support.rounded_twins import rounded_twin
from support.servers import metrics, started_apart
from transom.services.cli.plan.figures import make_plan
from transom.services.engine.options import WorkerOptions
from transom.services.server.options import ServerOptions


def options_of(pair, role):
    return WorkerOptions(**pair.settings(role))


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
    context, generation = options_of(pair, "context"), options_of(pair, "generation")
    plan = make_plan(str(model), ServerOptions(), context, generation, (tokens,))
    [figures] = plan["lengths"]
    assert figures["transfer_bytes"] == sum(each["bytes"] for each in figures["pairs"])
    return figures["transfer_bytes"]
