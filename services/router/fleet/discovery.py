"""Turns the URLs that the router was given into workers' addresses."""

import asyncio
import ipaddress
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

RESOLVE_SECONDS = 2.0


class Discovery:
    """Finds the workers of one role through DNS. Each address that a URL's host name has is one worker."""

    def __init__(self, urls: list[str]) -> None:
        self._addresses_by_url = {url: [url] for url in urls}
        self._left_out: set[str] = set()
        """Addresses that are not workers, though a name has them."""

    def __len__(self) -> int:
        return len(self._addresses_by_url)

    def addresses_of(self, url: str) -> list[str]:
        """Those of a URL that it has been given."""
        return self._addresses_by_url.get(url, [])

    def add(self, url: str, addresses: list[str]) -> None:
        self._addresses_by_url[url] = addresses
        self._left_out.difference_update(addresses)

    def remove(self, url: str) -> None:
        self._addresses_by_url.pop(url, None)

    def leave_out(self, addresses: Collection[str]) -> None:
        """Pass these over for as long as a name has them. After that, an address may well be a new worker's."""
        self._left_out.update(addresses)
        self._forget_unlisted()

    def workers(self) -> dict[str, str]:
        """Map each worker's address to the URL to show for it: the given one, if that stands for this worker alone."""
        shown_urls = {}
        for url, addresses in self._addresses_by_url.items():
            for address in addresses:
                if address not in self._left_out:
                    shown_urls[address] = url if len(addresses) == 1 else address
        return shown_urls

    async def resolve(self) -> None:
        """Look all names up again. One that fails keeps its addresses, so that a DNS outage takes no worker away."""
        urls = list(self._addresses_by_url)
        answers = await asyncio.gather(*(look_up(url) for url in urls))
        for url, addresses in zip(urls, answers, strict=True):
            if addresses and url in self._addresses_by_url:  # It may have been removed meanwhile.
                self._addresses_by_url[url] = addresses
        self._forget_unlisted()

    def _forget_unlisted(self) -> None:
        self._left_out &= {address for addresses in self._addresses_by_url.values() for address in addresses}


async def look_up(url: str) -> list[str]:
    """Return the URL once for each address of its host, or nothing if the host does not resolve."""
    parts = urlsplit(url)
    # A certificate is for the name, not for its addresses.
    if parts.scheme == "https" or _is_ip_address(parts.hostname or ""):
        return [url]
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(RESOLVE_SECONDS):
            records = await loop.getaddrinfo(parts.hostname, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    # A worker with addresses of both families must count once, so IPv6 is used only where there is no IPv4.
    hosts = {str(address[0]) for family, *_, address in records if family == socket.AF_INET}
    if not hosts:
        hosts = {f"[{address[0]}]" for *_, address in records}
    port = parts.port or 80
    return [parts._replace(netloc=f"{host}:{port}").geturl() for host in sorted(hosts)]


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
