"""Whatever a body holds, it is refused with a short 4xx, or gives a request that a worker can take."""

import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzzing.bodies import WELL_FORMED, random_body
from support.checkpoints import POSITIONS, VOCAB
from support.scripted import TOOLS_TEMPLATE
from transom.proto.codec import decode, encode
from transom.proto.generate import GenerateRequest
from transom.proto.tokens import token_outside
from transom.services.router.api.anthropic.requests import CountTokensBody, MessagesBody
from transom.services.router.api.anthropic.translate import answer_count_tokens, preprocess_message
from transom.services.router.api.bodies import parse_body
from transom.services.router.api.openai.chat_completions import preprocess_chat_completion
from transom.services.router.api.openai.completions import preprocess_completion
from transom.services.router.api.openai.requests import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from transom.services.router.api.openai.responses.requests import ResponsesBody
from transom.services.router.api.openai.responses.translate import preprocess_response
from transom.services.router.api.openai.tokenization import answer_detokenize, answer_tokenize
from transom.services.router.errors import ApiError
from transom.services.router.pipeline.request import PreprocessedRequest
from transom.services.router.pipeline.served_model import ServedModel
from transom.services.router.text.templates import ChatTemplates
from transom.services.router.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
ROUTES = {
    "/v1/completions": (CompletionBody, preprocess_completion, {"prompt": "Hi"}),
    "/v1/chat/completions": (ChatBody, preprocess_chat_completion, {"messages": HELLO}),
    "/v1/responses": (ResponsesBody, preprocess_response, {"input": "Hi"}),
    "/v1/messages": (MessagesBody, preprocess_message, {"messages": HELLO, "max_tokens": 1}),
    "/v1/messages/count_tokens": (CountTokensBody, answer_count_tokens, {"messages": HELLO}),
    "/tokenize": (TokenizeBody, answer_tokenize, {"prompt": "Hi"}),
    "/detokenize": (DetokenizeBody, answer_detokenize, {"tokens": [1]}),
}
paths = st.sampled_from(list(WELL_FORMED))
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters())
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4)


@pytest.fixture(scope="module")
def model(tiny):
    tokenizer = Tokenizer(tiny("gemma3"), POSITIONS)
    return ServedModel("tiny", tokenizer, ChatTemplates(tokenizer, TOOLS_TEMPLATE), VOCAB, POSITIONS, (257,))


def check(model, path, data):
    body_type, function, _ = ROUTES[path]
    try:
        outcome = function(parse_body(body_type, data), model)
    except ApiError as error:
        outcome = error
    # Either may have to come back from another process.
    copy = pickle.loads(pickle.dumps(outcome))
    if isinstance(outcome, ApiError):
        assert (copy.status, copy.body()) == (outcome.status, outcome.body())
        assert 400 <= copy.status < 500 and len(json.dumps(copy.body(), ensure_ascii=False).encode()) < 16 << 10
    elif isinstance(outcome, PreprocessedRequest):
        for job in copy.jobs[:3]:
            request = decode(encode(job.generate_request(copy.priority, b"")), GenerateRequest)
            assert request.prompt and request.needed_length <= POSITIONS
            assert token_outside(job.prompt.tokens, VOCAB) is None


@settings(max_examples=300)
@given(paths, st.data())
def test_any_value_in_any_field(model, path, data):
    body_type, _, required = ROUTES[path]
    names = st.sampled_from([*body_type.model_fields, *body_type.neutral_values, "unknown"])
    check(model, path, json.dumps(required | data.draw(st.dictionaries(names, values, max_size=2))).encode())


@settings(max_examples=300)
@given(paths, st.randoms(use_true_random=True))
def test_any_mutation_of_a_well_formed_body(model, path, rng):
    check(model, path, random_body(rng, path))


@given(paths, st.binary())
def test_any_bytes(model, path, data):
    check(model, path, data)
