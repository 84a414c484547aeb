"""Drafts change nothing that a client sees, whatever it asks of the sampler."""

from contextlib import ExitStack, closing

import pytest

from support.checkpoints import VOCAB, random_prompt
from support.drafts import ScriptedDrafter, draft_counts, speculating
from support.grammars import json_grammar
from support.pair import Pair
from support.servers import TINY, metrics, started_apart
from transom.proto.tokens import token_buffer
from transom.services.generation.grammars.launcher import Launcher
from transom.services.generation.grammars.pool import GrammarPool
from transom.services.models.config import read_stop_tokens

FEW_TOKENS = tuple((token, 12.0) for token in (5, 6, 7, 8))
SCHEMA = {"type": "array", "items": {"enum": ["a", "b", True]}, "minItems": 5, "maxItems": 7}
SETTINGS = [
    {"temperature": 0.0, "top_logprobs": 3},
    {"temperature": 1.0, "top_k": 3, "top_p": 0.9},
    {"temperature": 1.5, "min_p": 0.3},
    {"temperature": 0.0, "frequency_penalty": 0.7, "presence_penalty": -0.4},
    {"temperature": 0.7, "repetition_penalty": 1.3, "frequency_penalty": 0.1},
    *({"temperature": 1.0, "stop_tokens": (5, 6), "min_tokens": least} for least in (10, 11, 12)),
]
DRAFTERS = {"right": lambda position: True, "wrong": lambda position: False, "mixed": lambda position: position % 5}


async def outputs_of(pair, grammars, stop_tokens):
    """All the settings in one batch, and some again with a grammar."""
    with ExitStack() as stack:
        matchers = [stack.enter_context(closing(grammars.open(json_grammar(SCHEMA), token_buffer([])))) for _ in "abc"]
        requests = [(each | {"logit_bias": FEW_TOKENS}, None) for each in SETTINGS]
        requests += zip([each | {"stop_tokens": stop_tokens} for each in SETTINGS[:5:2]], matchers, strict=True)
        clients = []
        for seed, (sampling, matcher) in enumerate(requests):
            temperature = sampling.pop("temperature")
            prompt = random_prompt(6 + seed, seed)
            clients.append(pair.submit(prompt, 48, False, temperature, seed, sampling, matcher))
        while pair.generation.queued or not all(client.outputs and client.outputs[-1].finish for client in clients):
            for matcher in matchers:
                await matcher.until_ready()
            pair.generation.step()
    pair.assert_clean()
    # A later run finds its prompts in the cache.
    return [
        (client.prompt, [(token.id, token.logprob, token.top, token.finish) for token in client.outputs])
        for client in clients
    ]


async def test_tokens_and_logprobs_are_those_without_drafts(tiny):
    model = tiny("gemma3")
    stop_tokens = tuple(read_stop_tokens(model))
    with closing(Launcher(model, stop_tokens)) as launcher:
        grammars = GrammarPool(launcher, VOCAB)
        expected = await outputs_of(Pair(model), grammars, stop_tokens)
        assert [reply[-1][-1] for _, reply in expected].count("stop") >= 5

        pair = Pair(model, generation=speculating(drafts=3))
        assert await outputs_of(pair, grammars, stop_tokens) == expected
        assert all(draft_counts(pair.generation))

        texts = [prompt + [token for token, *_ in reply] for prompt, reply in expected]
        for name, is_right in DRAFTERS.items():
            pair.generation.runner.drafter = ScriptedDrafter(texts, is_right)
            accepted_before, rejected_before = draft_counts(pair.generation)
            assert await outputs_of(pair, grammars, stop_tokens) == expected, name
            accepted, rejected = draft_counts(pair.generation)
            assert (accepted > accepted_before + 50) == (name != "wrong")
            assert rejected > rejected_before or name == "right"


@pytest.mark.wide
def test_a_stop_string_or_a_schema_among_drafts_gives_the_same_reply(tiny, service):
    def reply(server, **fields):
        body = {"prompt": [1, 2, 3], "max_tokens": 60, "seed": 1, "logprobs": 1, "return_token_ids": True} | fields
        response = server.post("/v1/completions", **body).json()
        return response["choices"], response["usage"]["completion_tokens"]

    letters = service.post("/tokenize", prompt="abc", add_special_tokens=False).json()["tokens"]
    repetitive = {"logit_bias": dict.fromkeys(map(str, letters), 30), "temperature": 0, "frequency_penalty": 2}
    [whole], _ = reply(service, **repetitive)
    cases = [repetitive | {"stop": whole["text"][:end][-20:], "logprobs": None} for end in range(40, 46)]
    cases.append({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA | {"maxItems": 5}}}})
    drafting = ["--speculative-config", speculating()["speculative_config"]]
    with started_apart(tiny("gemma3"), *TINY, role_options={"generation": drafting}) as fleet:
        for case in cases:
            choices, tokens = reply(fleet, **case)
            assert (choices, tokens) == reply(service, **case) and choices[0]["finish_reason"] == "stop"
        assert metrics(fleet.worker_url("generation"))["speculative_tokens_total", "accepted"] > 0
        fleet.assert_clean()
