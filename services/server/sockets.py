"""A server's listening socket, and its URL."""

import ipaddress
import os
import socket
from urllib.parse import urlsplit

from transom import TransomError

_BACKLOG = 2048
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def listen(host: str, port: int) -> socket.socket:
    """Open a server's listening socket. Call it before anything slow, so that a port in use shows at once."""
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = candidates[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise TransomError(f"cannot listen on {host} port {port}: {os_error_text(error)}") from None


def os_error_text(error: Exception) -> str:
    """Return the operating system's own words for an error, which Python's wrappers tend to bury."""
    number = getattr(error, "errno", None)
    # The resolver's error numbers are negative, and strerror does not know them.
    if number is not None and number > 0:
        return os.strerror(number)
    return str(error)


def is_http_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def url_of(listener: socket.socket, has_tls: bool = False) -> str:
    """Return a URL at which this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    host = _LOOPBACK_OF_WILDCARD.get(host, host)
    if ":" in host:
        host = f"[{host}]"
    scheme = "https" if has_tls else "http"
    return f"{scheme}://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    host = listener.getsockname()[0]
    return ipaddress.ip_address(host).is_loopback
