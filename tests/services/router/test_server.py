"""Auth, TLS, CORS, and the bounds on what one client can take."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import openai
import pytest
import trustme

from support.servers import TINY, metrics, served
from support.waiting import eventually
from transom.proto.codec import decode
from transom.proto.generate import Failure

KEYS = ["old-secret", "new-secret"]


ORIGIN = "https://chat.example.com"


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.wide)], ids="{} API servers".format)
def guarded(request, tiny, tmp_path_factory):
    authority = trustme.CA()
    trusting = ssl.create_default_context()
    authority.configure_trust(trusting)
    certificate = authority.issue_cert("127.0.0.1")
    folder = tmp_path_factory.mktemp("tls")
    certificate.cert_chain_pems[0].write_to_path(folder / "chain.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    options = [f"--ssl-certfile={folder}/chain.pem", f"--ssl-keyfile={folder}/key.pem", f"--allowed-origins={ORIGIN}/"]
    options += [*(f"--api-key={key}" for key in KEYS), "--max-queued-requests=2", "--context=0"]
    options += [f"--api-server-count={request.param}", "--request-read-timeout=2"]
    with served(tiny("gemma3"), *TINY, *options, access=(KEYS[0], trusting)) as running:
        running.trusting = trusting
        yield running


def test_each_key_opens_everything_and_none_opens_only_the_probes(guarded):
    assert guarded.url.startswith("https://")
    assert guarded.client.with_options(api_key=KEYS[1]).models.list().data
    with pytest.raises(openai.AuthenticationError, match="API key"):
        guarded.client.with_options(api_key=KEYS[1][:-1]).models.list()
    for header in (b"", b"Bearer", b"Basic old-secret", b"Bearer \xff"):
        paths = ["/health", "/live", "/metrics", "//v1/models", "/cluster_info", "/tokenize", "/openapi.json"]
        answers = [guarded.http.get(guarded.url + path, headers={"Authorization": header}) for path in paths]
        assert [answer.status_code for answer in answers] == [200] * 3 + [401] * 4


def test_only_listed_origins_are_allowed(guarded, service):
    def allowed(target, origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST", "Authorization": ""}
        answer = target.http.options(
            "/v1/completions", headers=asking | {"Access-Control-Request-Headers": "authorization"}
        )
        return answer.headers.get("access-control-allow-origin")

    assert allowed(guarded, ORIGIN) == ORIGIN
    assert allowed(guarded, "https://other.example.com") is allowed(service, ORIGIN) is None


def test_a_full_queue_gives_429_and_empties_again(guarded):
    with ThreadPoolExecutor(3) as threads:
        guarded.children["generation"].suspend()
        try:
            asked = [threads.submit(guarded.complete, "Hi") for _ in range(3)]
            refused = eventually(lambda: next((each for each in asked if each.done()), None), "one is refused")
        finally:
            guarded.children["generation"].resume()
    assert isinstance(refused.exception(), openai.RateLimitError)
    assert refused.exception().response.headers["retry-after"] == "1"
    assert sum(each.exception() is None for each in asked) == 2
    # Requests that are refused leave the queue too.
    statuses = [guarded.post("/v1/completions", prompt=prompt).status_code for prompt in [[], [], [], "a"]]
    assert statuses == [400, 400, 400, 200]


def test_prompts_and_keys_stay_out_of_logs_metrics_and_command_lines(guarded):
    for fields in ({}, {"max_tokens": 999}, {"model": "private"}, {"private": 1}, {"stop": [["private"]]}):
        guarded.post("/v1/completions", prompt="private", **fields)
    guarded.http.get("/private?key=new-secret")
    seen = [guarded.process.output, guarded.http.get("/metrics").text, str(metrics(guarded.worker_url("generation")))]
    seen += [" ".join(child.cmdline()) for child in guarded.children.values()]
    assert not any(word in text for text in seen for word in ("private", "secret"))


def test_the_read_timeout_covers_tls_handshakes_refused_requests_and_workers(guarded):
    def connect(url, has_tls=False):
        # Left to itself, asyncio would end a handshake after a minute.
        connection = socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=50)
        return guarded.trusting.wrap_socket(connection, server_hostname="127.0.0.1") if has_tls else connection

    worker_url = guarded.worker_url("generation")
    half_a_body = b"POST /generate HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf"
    cases = [
        (connect(guarded.url), b"", b""),
        (connect(guarded.url), b"\x16\x03\x01", b""),
        (connect(guarded.url, has_tls=True), b"", b""),
        (connect(guarded.url, has_tls=True), b"GET /", b"HTTP/1.1 408"),
        (connect(guarded.url, has_tls=True), half_a_body, b"HTTP/1.1 401"),
        (connect(worker_url), half_a_body, b"HTTP/1.1 408"),
    ]
    for connection, request, _ in cases:
        connection.sendall(request)
    for connection, _, status in cases:
        with connection, connection.makefile("rb") as file:
            answer = file.read()
        assert answer[:12] == status
    assert "--request-read-timeout" in decode(answer.partition(b"\r\n\r\n")[2], Failure).reason


def test_a_huge_body_is_refused_before_it_is_sent(service):
    address = urlsplit(service.url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 100000000\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_huge_body_of_unstated_length_is_not_kept(service):
    router = service.children["router"]
    before = router.memory_info().rss
    peak = []

    def megabytes():
        for _ in range(100):
            yield b" " * 10**6
            peak.append(router.memory_info().rss)

    assert httpx.post(f"{service.url}/v1/completions", content=megabytes()).status_code == 413
    assert max(peak) - before < 40e6


@pytest.mark.wide
def test_a_client_that_does_not_read_holds_up_nobody(service):
    body = {"prompt": "Hi", "n": 16, "max_tokens": 250, "logprobs": 20, "stream": True, "ignore_eos": True}
    transport = httpx.HTTPTransport(socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)])
    with httpx.Client(transport=transport).stream("POST", f"{service.url}/v1/completions", json=body) as unread:
        assert unread.status_code == 200
        assert len(service.answer("Hi", 250).tokens) == 250
        service.assert_clean()
