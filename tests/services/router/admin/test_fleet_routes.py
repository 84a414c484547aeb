"""What a real router makes of requests to the routes that change the fleet."""

import pytest

from support.scripted import scripted_service

OPERATOR = {"Authorization": "Bearer token"}
ROUTES = [("POST", "/workers"), ("DELETE", "/workers"), ("POST", "/workers/role"), ("POST", "/reset_prefix_cache")]


@pytest.fixture(scope="module")
def router(tiny):
    options = ["--api-key=key", "--cluster-token=token", "--api-server-count=2"]
    with scripted_service(tiny("llama"), *options, api_key="key") as service:
        yield service


def error_of(router, method, path, **request):
    response = router.http.request(method, path, headers=OPERATOR, **request)
    error = response.json()["error"]
    return response.status_code, error["param"], error["message"]


def test_they_are_documented_and_take_no_api_key(router):
    documented = router.http.get("/openapi.json").json()["paths"]
    for method, path in ROUTES:
        assert method.lower() in documented[path]
        for spelling in (path, f"{path}/", f"{path}%0A"):
            assert router.http.request(method, spelling).json()["error"]["code"] == "invalid_cluster_token"


@pytest.mark.wide
def test_they_are_off_without_a_cluster_token(tiny):
    with scripted_service(tiny("llama")) as router:
        assert [router.http.request(*route).status_code for route in ROUTES] == [403] * len(ROUTES)


def test_a_bad_url_is_refused_without_being_quoted(router):
    tails = [":0", ":99999", ":1 ", ":1\n", ":1/\0", ":1?secret", ":1#secret", "..secret:1", ":1/" + "secret" * 400]
    others = ["", "secret", "ftp://127.0.0.1", "http://", "http://[::1", "http://me:secret@127.0.0.1:1", "http://é"]
    for url in others + [f"http://127.0.0.1{tail}" for tail in tails]:
        body = {"url": url, "role": "context"}
        for status, param, message in (
            error_of(router, "POST", "/workers", json=body),
            error_of(router, "POST", "/workers/role", json=body),
            error_of(router, "DELETE", "/workers", params={"url": url}),
        ):
            assert (status, param) == (400, "url") and "secret" not in message, url
    assert len(router.workers()) == 1


def test_other_mistakes_are_named(router):
    url = router.worker_url("generation")
    assert error_of(router, "POST", "/workers", json={"url": url, "role": "both"})[:2] == (400, "role")
    assert error_of(router, "POST", "/workers", json={"url": url, "weight": 2})[:2] == (400, "weight")
    assert error_of(router, "POST", "/workers/role", json={"url": url})[:2] == (400, "role")
    assert error_of(router, "DELETE", "/workers")[:2] == (400, "url")
    assert "already has" in error_of(router, "POST", "/workers", json={"url": f"{url}/"})[2]
    assert "the last one" in error_of(router, "DELETE", "/workers", json={"url": url})[2]
    assert "not supported" in error_of(router, "POST", "/reset_prefix_cache?reset_external=true")[2]
    assert error_of(router, "POST", "/reset_prefix_cache?reset_external=maybe")[:2] == (400, "reset_external")
