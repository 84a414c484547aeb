"""Processes of a release and of today serve together, over UCX, and answer exactly as the release's alone do."""

import json

import pytest

from compat.comparison import assert_kept
from compat.fleets import complete, post
from compat.scraping import total
from support.checkpoints import random_prompt
from support.waiting import eventually

SAMPLING = {
    "temperature": 0.9,
    "seed": 11,
    "top_k": 50,
    "top_p": 0.95,
    "min_p": 0.01,
    "logit_bias": {"5": 2.0},
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
    "presence_penalty": 0.2,
    "n": 2,
}
SCHEMA = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
# The router, the context worker, the generation worker, and the layout of the last.
FLEETS = [
    ("old", "new", "new", "generation"),
    ("new", "old", "old", "generation"),
    ("old", "old", "new", "generation"),
    ("new", "new", "old", "generation"),
    ("new", "old", "new", "wide-generation"),
    ("old", "new", "old", "wide-generation"),
]


class Fleet:
    def __init__(self, name, router, context, generation, all_old_router):
        self.name, self.router, self.all_old_router = name, router, all_old_router
        self.context, self.generation = context, generation

    def prompt(self, length):
        """The fleets share their workers, so each needs prompts that no other has left in a cache."""
        return random_prompt(length, self.name)

    def assert_same_answer(self, ask, needs_transfer=True, **fields):
        """Returns how many of the prompt's tokens were cached."""
        sent, received = self._bytes_moved(self.context), self._bytes_moved(self.generation)
        failures = total(self.generation, "remote_prefill_failures_total")
        reply = ask(self.router, **fields)
        assert total(self.generation, "remote_prefill_failures_total") == failures, "the remote prefill failed"
        if needs_transfer:
            assert self._bytes_moved(self.generation) > received, "no KV crossed the link"
            eventually(lambda: self._bytes_moved(self.context) > sent, "the context worker counts what it sent")
        # Under its own salt, the all-old fleet cannot reuse KV that today's code has computed.
        expected = ask(self.all_old_router, **fields | {"cache_salt": "all old"})
        assert_kept(expected["choices"], reply["choices"], "answer")
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def _bytes_moved(self, worker):
        return total(worker, "kv_transfer_bytes_total")


@pytest.fixture(params=FLEETS, ids=lambda names: "{}-router,{}-context,{}-{}".format(*names))
def fleet(request, old_servers, new_servers):
    servers = {"old": old_servers, "new": new_servers}
    routers_age, contexts_age, generations_age, layout = request.param
    context, generation = servers[contexts_age].worker("context"), servers[generations_age].worker(layout)
    router = servers[routers_age].router(context, generation)
    return Fleet(request.param, router, context, generation, old_servers.own_router(layout))


def chat(router, **fields):
    return post(router, "/v1/chat/completions", **fields)


def test_a_prompt_and_then_only_the_rest_of_a_longer_one(fleet):
    prompt = fleet.prompt(42)
    assert fleet.assert_same_answer(complete, prompt=prompt) == 0
    assert fleet.assert_same_answer(complete, prompt=prompt + fleet.prompt(11)) >= 40


def test_salts_keep_tenants_apart(fleet):
    prompt = fleet.prompt(30)
    assert fleet.assert_same_answer(complete, prompt=prompt, cache_salt="one") == 0
    assert fleet.assert_same_answer(complete, prompt=prompt, cache_salt="another") == 0


def test_a_seeded_sample(fleet):
    fleet.assert_same_answer(complete, prompt=fleet.prompt(27), **SAMPLING)


def test_a_chat_that_is_held_to_a_schema(fleet):
    fleet.assert_same_answer(
        chat,
        messages=[{"role": "user", "content": "Are you sure?"}],
        response_format={"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}},
        cache_salt=str(fleet.name),
        max_tokens=20,
        temperature=0,
        logprobs=True,
        return_token_ids=True,
    )


def test_a_scored_prompt(fleet):
    # A generation worker scores a prompt by itself.
    fleet.assert_same_answer(complete, needs_transfer=False, prompt=fleet.prompt(21), echo=True)


def streamed(router, **fields):
    """Gather a stream's events by choice, since choices take turns in any order."""
    fields |= {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 12, "ignore_eos": True}
    *lines, done = router.post("/v1/completions", json=fields).text.strip().split("\n\n")
    assert done == "data: [DONE]"
    *chunks, last = [json.loads(line.removeprefix("data: ")) for line in lines]
    entries = sorted((chunk["choices"][0] for chunk in chunks), key=lambda entry: entry["index"])
    return {"choices": entries, "usage": last["usage"]}


@pytest.mark.parametrize("logprobs", [None, 0])
def test_streams_whose_tokens_a_channel_would_pack(fleet, logprobs):
    prompt = fleet.prompt(24 if logprobs is None else 25)
    fleet.assert_same_answer(streamed, prompt=prompt, logprobs=logprobs, **SAMPLING)
