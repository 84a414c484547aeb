"""Which addresses and interfaces a worker uses between its machines. All follow from --master-addr."""

import ipaddress
import logging
import os
import socket

import psutil

from transom import TransomError
from transom.services.server.sockets import listen, os_error_text

log = logging.getLogger(__name__)


def is_loopback(host: str) -> bool:
    """Any other name may stand for a loopback address on one machine, and for a real one on the rest."""
    address = _parsed(host)
    return host == "localhost" if address is None else address.is_loopback


def listen_as_master(host: str, port: int) -> socket.socket:
    """For a name this listens on every interface, since a machine often resolves its own name to loopback, or late."""
    if is_loopback(host) or _parsed(host) is not None:
        try:
            return listen(host, port)
        except TransomError as error:
            raise TransomError(f"{error}; those are --master-addr and --master-port, and this is machine 0") from None
    if not socket.has_dualstack_ipv6():
        return listen("0.0.0.0", port)
    try:
        return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
    except OSError as error:
        raise TransomError(f"cannot listen on --master-port {port}: {os_error_text(error)}") from None


def own_host(connection: socket.socket) -> str:
    """This machine's address, as the one at the other end reaches it."""
    host: str = connection.getsockname()[0]
    return host.removeprefix("::ffff:")


def use_interface_of(host: str) -> None:
    """Have gloo, NCCL and UCX use the interface that has this address, unless their variables are set."""
    if is_loopback(host):
        return  # That is their default in a worker.
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            log.info("the other machines are reached from %s, on %s", host, name)
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # Without the sign it is a prefix.
            os.environ.setdefault("UCX_NET_DEVICES", name)
            return
    raise TransomError(f"no interface has the address {host}; give --master-addr an address that one has")


def _parsed(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
