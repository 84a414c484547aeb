"""Bodies that are malformed, or too costly to parse."""

import httpx
import pytest


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff",
        b"[" * 100_000,
        b'{"prompt": "a", "metadata": %b}' % (b"[" * 201 + b"]" * 201),
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
    ],
    ids=range(9),
)
def test_a_malformed_body_is_a_400_in_openais_shape(service, body):
    response = httpx.post(f"{service.url}/v1/completions", content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize("values", [[[]] * 250_000, [0] * 1_250_001], ids=["brackets", "commas"])
def test_a_body_of_too_many_values_is_not_parsed(service, values):
    assert service.post("/v1/completions", prompt="Hi", metadata=values).status_code == 413
