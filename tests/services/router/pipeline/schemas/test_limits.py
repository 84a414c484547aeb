"""The router's limits on a schema. They are checked without a worker."""

import json
from unittest.mock import Mock

import pytest
from llguidance import LLMatcher

from support.grammars import grammar_for, json_grammar
from support.hostile_schemas import (
    LINKS,
    STRING,
    as_forced_tool,
    as_response_format,
    chained_definitions,
    long_description,
)
from transom.services.router.api.bodies import parse_body
from transom.services.router.api.openai.chat_completions import to_chat_request
from transom.services.router.api.openai.requests import ChatBody
from transom.services.router.errors import ApiError
from transom.services.router.pipeline.request import PreprocessedRequest
from transom.services.router.pipeline.schemas.limits import MAX_DEPTH, MAX_VALUES, check_schemas
from transom.services.router.pipeline.schemas.references import MAX_URIS

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def chat_grammar(**fields):
    body = parse_body(ChatBody, json.dumps({"messages": [{"role": "user", "content": "Hi"}]} | fields).encode())
    return grammar_for(to_chat_request(body).output)


def assert_refused(schema, cause):
    with pytest.raises(ApiError, match=cause):
        check_schemas([schema], "response_format")


@pytest.mark.parametrize(("carry", "field"), [(as_response_format, "response_format"), (as_forced_tool, "tools")])
@pytest.mark.parametrize(
    ("make_schema", "n", "cause"),
    [
        (chained_definitions, 1, "2048 levels deep"),
        (long_description, 128, "4194304 bytes"),
        (lambda: {"properties": {"a": {"const": "é" * 800_000}}}, 1, "4194304 bytes"),
        (lambda: {"enum": list(range(MAX_VALUES))}, 1, "131072 JSON values"),
    ],
    ids=["depth", "size", "size once escaped", "values"],
)
def test_a_refusal_names_the_field_and_the_limit(carry, field, make_schema, n, cause):
    with pytest.raises(ApiError, match=f"{field}: .*{cause}") as refusal:
        chat_grammar(n=n, **carry(make_schema()))
    assert (refusal.value.status, refusal.value.param, refusal.value.code) == (400, field, "limit_exceeded")


@pytest.mark.parametrize(("characters", "at_once"), [(100_000, 128), (200_000, 83), (4_000_000, 4)])
def test_with_a_large_schema_fewer_choices_run_at_once(characters, at_once):
    grammar = chat_grammar(n=128, **as_response_format({"const": "x" * characters}))
    request = Mock(jobs=[Mock(grammar=grammar)], pixel_bytes=0)
    assert PreprocessedRequest.concurrent_choices.fget(request) == at_once


@pytest.mark.parametrize("keyword", LINKS)
def test_depth_counts_through_every_keyword(keyword):
    levels_per_link = 1 if keyword == "$ref" else 2
    most_links = (MAX_DEPTH - 2) // levels_per_link
    check_schemas([chained_definitions(most_links, keyword)], "response_format")
    assert_refused(chained_definitions(most_links + 1, keyword), "levels deep")


def chain(count, reference, identity=lambda index: {}, name=lambda index: f"d{index}"):
    """Definitions by name, each of which refers to the next."""
    links = [{"allOf": [{"$ref": reference(index + 1)}]} for index in range(count)]
    return {name(index): identity(index) | link for index, link in enumerate([*links, STRING])}


def under(keyword, reference, draft=None, **naming):
    return lambda count: (draft or {}) | {keyword: chain(count, reference, **naming), "allOf": [{"$ref": reference(0)}]}


SPELLINGS = {
    "definitions": under("definitions", "#/definitions/d{}".format),
    "any pointer": under("default", "#/default/d{}".format),
    "escapes": under("$defs", "#/%24defs/a~1b~0%20{}".format, name="a/b~ {}".format),
    "$anchor": under("$defs", "#a{}".format, identity=lambda index: {"$anchor": f"a{index}"}),
    "relative $id": under("$defs", "./d{}.json".format, identity=lambda index: {"$id": f"d{index}.json"}),
    "urn": under("$defs", "urn:test:{}".format, identity=lambda index: {"$id": f"urn:test:{index}"}),
    "anchor in $id": under("definitions", "#a{}".format, DRAFT_7, identity=lambda index: {"$id": f"#a{index}"}),
    "draft 4": under("definitions", "#a{}".format, DRAFT_4, identity=lambda index: {"id": f"#a{index}"}),
    "own $id": under("$defs", "urn:test:root#/$defs/d{}".format, {"$id": "urn:test:root"}),
    "array": lambda count: {"examples": list(chain(count, "#/examples/{}".format).values()), "$ref": "#/examples/0"},
    "inner resource": lambda count: {"items": {"$id": "inner.json"} | chained_definitions(count, "allOf")},
    "property named as a keyword": lambda count: {
        "$defs": chained_definitions(count, "allOf")["$defs"],
        "properties": {"enum": {"$ref": "#/$defs/d0"}},
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_depth_counts_through_every_reference_that_llguidance_follows(spelling):
    make_schema = SPELLINGS[spelling]
    assert LLMatcher.validate_grammar(json_grammar(make_schema(3))) == ""
    check_schemas([make_schema(1000)], "response_format")
    assert_refused(make_schema(1040), "levels deep")


def test_depth_counts_when_the_end_of_a_chain_is_met_first():
    definitions = chained_definitions()["$defs"]
    backwards = [{"$ref": f"#/$defs/{name}"} for name in reversed(definitions)]
    assert_refused({"$defs": definitions, "anyOf": backwards}, "levels deep")


def test_recursion_sharing_and_unused_definitions_are_no_depth():
    everything = {f"p{index}": {"$ref": f"#/$defs/d{index}"} for index in range(100)}
    mutual = {"$defs": {f"d{index}": {"properties": dict(everything)} for index in range(100)}, "$ref": "#/$defs/d0"}
    twice = {f"d{index}": {"anyOf": [{"$ref": f"#/$defs/d{index + 1}"}] * 2} for index in range(200)}
    twice["d200"] = STRING
    unused = {"$defs": chained_definitions()["$defs"]}
    for schema in ({"items": {"$ref": "#"}}, mutual, {"$defs": twice, "$ref": "#/$defs/d0"}, unused):
        assert chat_grammar(**as_response_format(schema))


@pytest.mark.parametrize("reference", ["#/nowhere", "#/anyOf/9", "#/anyOf/x", "#/type/0", "#none", "//[", "a.json", 1])
def test_a_reference_to_nothing_is_no_depth(reference):
    check_schemas([{"type": "object", "anyOf": [{"$ref": reference}]}], "response_format")


def test_uris_are_limited():
    assert_refused({"anyOf": [{"$id": f"d{index}"} for index in range(MAX_URIS + 1)], "$ref": "d0"}, "8192 URIs")
    assert_refused({"$ref": "d" * 2000}, "1024 characters")


def test_tools_share_the_limits_and_an_unused_one_does_not_count():
    def tools(count, schema):
        return [{"type": "function", "function": {"name": f"f{index}", "parameters": schema}} for index in range(count)]

    described = {"properties": {f"p{index}": STRING | {"description": "x" * 300} for index in range(20)}}
    assert chat_grammar(tools=tools(512, described), tool_choice="required")
    large = tools(5, long_description(1_000_000))
    assert chat_grammar(tools=large, tool_choice={"type": "function", "function": {"name": "f0"}})
    with pytest.raises(ApiError, match="4194304 bytes"):
        chat_grammar(tools=large, tool_choice="required")
