"""What is fetched and what is not. One loopback server is both the allowed host, 127.0.0.1, and a refused one."""

import asyncio
import gzip
import itertools
import socket
import time

import pytest

from support.images import media_server
from transom.services.router.errors import ApiError
from transom.services.router.images import fetching
from transom.services.router.images.errors import ImageLimitError
from transom.services.router.images.fetching import Fetcher, RemoteImage
from transom.services.router.images.limits import MAX_FILE_BYTES, MAX_REDIRECTS, MAX_TOTAL_FILE_BYTES
from transom.services.router.options import RouterOptions

FILE = (200, {}, [b"fi", b"le"])
MIB = bytes(1 << 20)


@pytest.fixture
def server():
    with media_server() as running:
        running.pages["/file"] = FILE
        yield running


async def fetch(*urls, allowed=("127.0.0.1",), seconds=60):
    images = [RemoteImage(url, position) for position, url in enumerate(urls)]
    downloads = await Fetcher(allowed, seconds).fetch(images, len(urls), "messages", lambda _: None)
    return [downloads[url].file() for url in urls]


async def refusal(*urls, **settings):
    with pytest.raises(ApiError) as raised:
        await fetch(*urls, **settings)
    assert raised.value.status == 400 and "secret" not in str(raised.value)
    return str(raised.value)


async def test_a_signed_url_is_sent_as_it_is_and_nothing_else_is(server):
    server.pages["/moved"] = (302, {"Location": "file?key=a%2Fb%7e", "Set-Cookie": "session=1"}, [])
    assert await fetch(f"{server.other_url.upper()}/moved?key=%2F%41", allowed=["localhost"]) == [b"file"]
    assert [path for path, _ in server.requests] == ["/moved?key=%2F%41", "/file?key=a%2Fb%7e"]
    assert set(server.requests[1][1]) == {"Host", "User-Agent", "Accept", "Accept-Encoding"}


async def test_a_server_may_send_long_headers(server):
    server.pages["/page"] = (200, {"Content-Security-Policy": "a" * 20_000}, [b"file"])
    assert await fetch(f"{server.url}/page") == [b"file"]


async def test_without_the_option_nothing_is_fetched(server):
    assert "without --allowed-media-domains" in await refusal(f"{server.url}/file?secret", allowed=())
    assert not server.requests


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://localhost:PORT/file?secret", "'localhost', which is not in --allowed-media-domains"),
        ("http://localhost:PORT/file#@127.0.0.1", "'localhost'"),
        ("http://127.0.0.1@localhost:PORT/file", "a user name or a password"),
        ("http://user:secret@127.0.0.1:PORT/file", "a user name or a password"),
        ("ftp://127.0.0.1:PORT/secret", "not http:"),
        (f"file://{__file__}", "not http:"),
        ("http://127.0.0.1:secret/file", "malformed"),
        ("http://[secret/file", "malformed"),
    ],
    ids=["host", "fragment", "user-as-host", "password", "ftp", "file", "port", "bracket"],
)
async def test_a_url_is_refused_also_at_the_end_of_a_redirect(server, url, cause):
    url = url.replace("PORT", str(server.server_port))
    message = await refusal(f"{server.url}/file", url)
    assert message.startswith("messages: image 2 of 2 ") and cause in message
    assert not server.requests

    server.pages["/moved"] = (307, {"Location": url}, [])
    assert cause in await refusal(f"{server.url}/moved")
    assert [path for path, _ in server.requests] == ["/moved"]


async def test_redirects_end(server):
    server.pages["/loop"] = (301, {"Location": "/loop"}, [])
    assert f"limit of {MAX_REDIRECTS} times" in await refusal(f"{server.url}/loop")
    assert len(server.requests) == 1 + MAX_REDIRECTS


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        ((403, {}, [b"secret"]), "status 403"),
        ((302, {}, []), "status 302"),
        ((200, {"Content-Length": 9}, [b"file"]), "ended in ClientPayloadError"),
        ((200, {"Content-Length": MAX_FILE_BYTES + 1}, []), f"limit of {MAX_FILE_BYTES} bytes"),
        ((200, {}, [MIB] * 99), f"limit of {MAX_FILE_BYTES} bytes"),
        ((200, {"Content-Encoding": "br"}, [b"file"]), "encoding 'br'"),
    ],
)
async def test_a_bad_response_is_explained(server, page, cause):
    server.pages["/bad"] = page
    assert cause in await refusal(f"{server.url}/bad?secret")


async def test_a_compressed_response_is_bounded_too(server):
    server.pages["/small"] = (200, {"Content-Encoding": "gzip"}, [gzip.compress(b"file")])
    server.pages["/large"] = (200, {"Content-Encoding": "gzip"}, [gzip.compress(MIB * 21, 1)])
    assert await fetch(f"{server.url}/small") == [b"file"]
    with pytest.raises(ImageLimitError):
        await fetch(f"{server.url}/large")


async def test_all_files_together_are_bounded(server):
    server.pages["/large"] = (200, {}, [MIB] * 17)
    assert str(MAX_TOTAL_FILE_BYTES) in await refusal(*(f"{server.url}/large?{number}" for number in range(4)))


def trickle():
    for _ in itertools.count():
        time.sleep(0.01)
        yield b"."


async def test_a_server_that_trickles_or_is_not_there_is_given_up(server):
    server.pages["/slow"] = (200, {}, trickle())
    assert "within 0.1 s (--image-fetch-timeout)" in await refusal(f"{server.url}/slow", seconds=0.1)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "cannot be reached" in await refusal(f"http://127.0.0.1:{deaf.getsockname()[1]}/?secret")


async def test_only_so_many_connections_are_open_at_once(monkeypatch):
    monkeypatch.setattr(fetching, "_REQUESTS_AT_ONCE", 2)
    open_now, most_open = 0, 0

    async def answer(reader, writer):
        nonlocal open_now, most_open
        open_now += 1
        most_open = max(most_open, open_now)
        await reader.readuntil(b"\r\n\r\n")
        await asyncio.sleep(0.02)
        open_now -= 1
        writer.write(b"HTTP/1.0 200 OK\r\n\r\nfile")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        images = [RemoteImage(f"http://127.0.0.1:{port}/{number}", number) for number in range(10)]
        fetcher = Fetcher(["127.0.0.1"], 60)
        fetched = await asyncio.gather(*(fetcher.fetch(images, 10, "input", lambda _: None) for _ in range(4)))
    assert [len(each) for each in fetched] == [10] * 4 and 1 < most_open <= 8


def test_hosts_are_given_in_any_spelling():
    options = RouterOptions(allowed_media_domains=["Example.COM., bücher.example", "[::1]"])
    assert options.allowed_media_domains == ("example.com", "xn--bcher-kva.example", "::1")


@pytest.mark.parametrize("host", ["https://example.com", "example.com:80", "*", "*.example.com", ""])
def test_what_is_no_host_is_refused_as_an_option(host):
    with pytest.raises(ValueError, match="each must be a host"):
        RouterOptions(allowed_media_domains=[host])
