"""Sampling defaults from a model's generation_config.json."""

import json
from dataclasses import replace

import pytest

from support.preprocessing import CONTEXT, preprocess, smollm_with
from transom import TransomError
from transom.services.router.pipeline.generation_config import GenerationConfig, read_generation_config

ROUTES = [{"prompt": "Hi"}, {"messages": [{"role": "user", "content": "Hi"}]}]
RECOMMENDED = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.1}
NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "generation_config.json").write_text(text, encoding)
        return read_generation_config(tmp_path)

    return write_and_read


def job(config, **fields):
    return preprocess(replace(smollm_with(), generation_config=config), **fields).jobs[0]


@pytest.mark.parametrize("route", ROUTES)
def test_the_file_decides_only_what_a_request_leaves_out(read, route):
    def sampling(config, **fields):
        return job(config, **route, **fields).sampling.model_dump(include=set(NEUTRAL))

    config = read(RECOMMENDED | {"do_sample": True, "eos_token_id": [1, 2], "transformers_version": "5"})
    assert sampling(config) == sampling(config, temperature=None) == RECOMMENDED
    assert sampling(config, **NEUTRAL) == sampling(GenerationConfig()) == NEUTRAL
    assert sampling(config, temperature=0, top_k=-1) == RECOMMENDED | {"temperature": 0, "top_k": 0}


@pytest.mark.parametrize(
    ("max_new_tokens", "fields", "limits"),
    [(5, {}, [5, 5]), (99, {}, [16, 99]), (5, {"max_tokens": 200}, [200, 200]), (5, {"min_tokens": 30}, [30, 30])],
)
def test_max_new_tokens_ends_a_reply_that_has_no_limit(read, max_new_tokens, fields, limits):
    config = read({"max_new_tokens": max_new_tokens})
    assert [job(config, **route, **fields).max_tokens for route in ROUTES] == limits


def test_max_new_tokens_never_outgrows_the_context(read):
    chat = job(read({"max_new_tokens": 10**9}), **ROUTES[1])
    assert chat.max_tokens + len(chat.prompt.tokens) == CONTEXT


def test_a_model_that_is_not_to_be_sampled_is_greedy(read):
    assert read({"do_sample": False, "temperature": 0.7}).temperature == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_nulls_and_an_editors_encoding_change_nothing(read, encoding):
    assert read({"top_k": 20, "top_p": None, "do_sample": None}, encoding) == GenerationConfig(top_k=20)


def test_numbers_may_be_written_loosely(read):
    assert read({"top_k": 20.0, "temperature": "0.6"}) == GenerationConfig(top_k=20, temperature=0.6)


def test_a_missing_file_is_logged(tmp_path, caplog):
    assert read_generation_config(tmp_path) == GenerationConfig()
    assert "changes nothing, since there is no" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"temperature": "warm"}, "temperature: Input should be a valid number"),
        ({"top_p": 95}, "top_p: Input should be less than or equal to 1"),
        ({"top_k": 2.5}, "top_k: "),
        ({"max_new_tokens": 0}, "max_new_tokens: "),
        ('{"temperature": NaN}', "temperature: Input should be a finite number"),
        ('{"temperature": 0,6}', "line 1 column"),
        ("[]", "does not hold a JSON object"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(read, content, cause):
    with pytest.raises(TransomError, match=f"generation_config.json.*{cause}"):
        read(content)
