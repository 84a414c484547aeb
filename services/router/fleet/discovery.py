"""Turns the URLs that the router was given into workers' addresses."""

import asyncio
import ipaddress
import socket
from urllib.parse import urlsplit

RESOLVE_SECONDS = 2.0


class Names:
    def __init__(self, urls: list[str]) -> None:
        self._addresses = {url: [url] for url in urls}

    def workers(self) -> dict[str, str]:
        """Each address, with the URL to show for it."""
        return {
            address: url if len(addresses) == 1 else address
            for url, addresses in self._addresses.items()
            for address in addresses
        }

    async def resolve(self) -> None:
        """A name that does not resolve keeps its last addresses, so that a DNS outage takes no worker away."""
        for url, addresses in zip(self._addresses, await asyncio.gather(*map(_look_up, self._addresses)), strict=True):
            self._addresses[url] = addresses or self._addresses[url]


async def _look_up(url: str) -> list[str]:
    parts = urlsplit(url)
    # A certificate is for the name, not for its addresses.
    if parts.scheme == "https" or _is_address(parts.hostname or ""):
        return [url]
    try:
        async with asyncio.timeout(RESOLVE_SECONDS):
            found = await asyncio.get_running_loop().getaddrinfo(parts.hostname, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    # A worker with addresses of both families must count once.
    hosts = {str(address[0]) for family, *_, address in found if family == socket.AF_INET}
    hosts = hosts or {f"[{address[0]}]" for *_, address in found}
    return [parts._replace(netloc=f"{host}:{parts.port or 80}").geturl() for host in sorted(hosts)]


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
