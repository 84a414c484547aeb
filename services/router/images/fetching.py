"""Downloads images, from the hosts of `--allowed-media-domains` and no others."""

import asyncio
import re
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import aiohttp
from yarl import URL

from transom import __version__
from transom.services.router.errors import ApiError
from transom.services.router.images.errors import ImageError, ImageLimitError, blaming_image
from transom.services.router.images.limits import MAX_FILE_BYTES, MAX_REDIRECTS, MAX_TOTAL_FILE_BYTES

_REQUESTS_AT_ONCE = 32
_CONNECTIONS_PER_REQUEST = 4
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": f"transom/{__version__}", "Accept": "image/*", "Accept-Encoding": "identity"}
_MOST_HEADER_BYTES = 64 << 10  # A Content-Security-Policy can be longer than aiohttp's 8 KiB.
_ENCODED_URL = re.compile(r"[!-~]+")
_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS
_MOST_QUOTED_CHARACTERS = 100


class RemoteImage(NamedTuple):
    url: str
    position: int
    """Among all images of its request."""


class Download(NamedTuple):
    """A response's body as it came. Some servers compress one whatever they are asked."""

    body: bytes
    is_gzipped: bool

    def file(self) -> bytes:
        """This can take a while, so it is not for the event loop."""
        if not self.is_gzipped:
            return self.body
        try:
            file = zlib.decompressobj(_GZIP_WINDOW_BITS).decompress(self.body, MAX_FILE_BYTES + 1)
        except zlib.error:
            raise ImageError("came in a broken gzip encoding") from None
        _check_file_size(len(file))
        return file


class Fetcher:
    """Fetches the images of a few requests at a time. Each request has `timeout_seconds` for all of its own."""

    def __init__(self, allowed_hosts: Collection[str], timeout_seconds: float) -> None:
        self._allowed_hosts = frozenset(allowed_hosts)
        self._timeout_seconds = timeout_seconds
        self._turns = asyncio.Semaphore(_REQUESTS_AT_ONCE)

    async def fetch(
        self, images: Sequence[RemoteImage], count: int, field: str, on_bytes: Callable[[int], None]
    ) -> dict[str, Download]:
        """Return the downloads by URL, or raise an ApiError about one of the `count` images in `field`.

        `on_bytes` is told of each piece that arrives, and may raise an ApiError.
        """
        urls = {}
        for image in images:
            with blaming_image(image.position, count, field):
                urls[image] = self._check(_parse(image.url), "is at")
        if not urls:
            return {}
        downloads = {}
        total_bytes = 0

        def count_bytes(size: int) -> None:
            nonlocal total_bytes
            total_bytes += size
            if total_bytes > MAX_TOTAL_FILE_BYTES:
                raise ImageLimitError(f"brings the images' files over the limit of {MAX_TOTAL_FILE_BYTES} bytes")
            on_bytes(size)

        async def fetch_one(session: aiohttp.ClientSession, image: RemoteImage, deadline: float) -> None:
            with blaming_image(image.position, count, field):
                downloads[image.url] = await self._fetch_by(deadline, session, urls[image], count_bytes)

        try:
            async with self._turns, _new_session() as session, asyncio.TaskGroup() as tasks:
                deadline = asyncio.get_running_loop().time() + self._timeout_seconds
                for image in urls:
                    tasks.create_task(fetch_one(session, image, deadline))
        except* ApiError as refusals:
            raise refusals.exceptions[0] from None
        return downloads

    async def _fetch_by(
        self, deadline: float, session: aiohttp.ClientSession, url: URL, on_bytes: Callable[[int], None]
    ) -> Download:
        # aiohttp's own messages quote the URL.
        try:
            async with asyncio.timeout_at(deadline):
                return await self._follow(session, url, on_bytes)
        except TimeoutError:
            raise ImageError(f"did not arrive within {self._timeout_seconds:g} s (--image-fetch-timeout)") from None
        except aiohttp.ClientSSLError:
            raise ImageError("could not be fetched: its server's TLS or certificate is not valid") from None
        except aiohttp.ClientConnectorError:
            raise ImageError("could not be fetched: its server cannot be reached") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise ImageError(f"could not be fetched: the exchange ended in {type(error).__name__}") from None

    async def _follow(self, session: aiohttp.ClientSession, url: URL, on_bytes: Callable[[int], None]) -> Download:
        for _ in range(1 + MAX_REDIRECTS):
            async with session.get(url, allow_redirects=False) as response:
                location = response.headers.get("Location")
                if response.status not in _REDIRECT_STATUSES or location is None:
                    return await _read(response, on_bytes)
            url = self._check(url.join(_parse(location)), "is redirected to")
        raise ImageLimitError(f"is redirected more than the limit of {MAX_REDIRECTS} times")

    def _check(self, url: URL, verb: str) -> URL:
        """Return a URL that may be fetched. This very object must be, since parsers differ on where a host is."""
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise ImageError(f"{verb} a URL that is not http:, https: or like data:image/png;base64,iVBOR...")
        if not self._allowed_hosts:
            raise ImageError(f"{verb} a URL, but none is fetched without --allowed-media-domains; send a data: URL")
        if "@" in url.raw_authority:
            raise ImageError(f"{verb} a URL with a user name or a password, which are not passed on")
        host = url.raw_host.lower().removesuffix(".")
        if host not in self._allowed_hosts:
            raise ImageError(f"{verb} {host[:_MOST_QUOTED_CHARACTERS]!r}, which is not in --allowed-media-domains")
        return url


def _parse(text: str) -> URL:
    text = text.strip()
    try:
        # Encoding a URL again would break its signature, if it has one.
        url = URL(text, encoded=_ENCODED_URL.fullmatch(text) is not None)
        _ = url.raw_host, url.port  # These are parsed only when they are asked for.
    except (ValueError, IndexError):
        raise ImageError("has a malformed URL") from None
    return url


def _new_session() -> aiohttp.ClientSession:
    """It knows nothing of other requests, cookies, proxies or `.netrc`."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=_CONNECTIONS_PER_REQUEST),
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers=_HEADERS,
        auto_decompress=False,
        max_line_size=_MOST_HEADER_BYTES,
        max_field_size=_MOST_HEADER_BYTES,
    )


async def _read(response: aiohttp.ClientResponse, on_bytes: Callable[[int], None]) -> Download:
    if response.status != 200:
        raise ImageError(f"could not be fetched: its server answered with the status {response.status}")
    encoding = response.headers.get("Content-Encoding", "").lower()
    if encoding not in ("", "identity", "gzip"):
        raise ImageError(f"came in the encoding {encoding[:_MOST_QUOTED_CHARACTERS]!r}, which was not asked for")
    _check_file_size(response.content_length or 0)
    body = bytearray()
    async for piece in response.content.iter_any():
        _check_file_size(len(body) + len(piece))
        on_bytes(len(piece))
        body += piece
    return Download(bytes(body), is_gzipped=encoding == "gzip")


def _check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ImageLimitError(f"has more than the limit of {MAX_FILE_BYTES} bytes")
