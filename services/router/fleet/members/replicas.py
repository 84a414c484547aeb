"""Where a router reaches the replicas that a worker lists. No I/O, no clock.

The router sends them its cluster token, and users' prompts. So a worker names no URL, but only a port, and an IP
address for a replica on another machine.
"""

from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from transom.proto.workers import ReplicaAddress


def replica_url(worker_url: str, replica: ReplicaAddress) -> str:
    host = replica.host or urlsplit(worker_url).hostname or ""
    return f"http://[{host}]:{replica.port}" if ":" in host else f"http://{host}:{replica.port}"


def why_out_of_bounds(worker_url: str, replica: ReplicaAddress) -> str | None:
    """Why a router that reaches a worker at this URL must not connect to that replica, if it must not."""
    worker = urlsplit(worker_url)
    if worker.scheme != "http" or worker.path.strip("/"):
        return "its worker is behind a proxy, which the router does not go around"
    if not replica.host:
        return None
    host = _parse(replica.host)
    if host is None:
        return "its host is not an IP address"
    worker_host = _parse(worker.hostname or "")
    is_worker_local = worker_host is not None and worker_host.is_loopback
    if host.is_link_local or host.is_multicast or host.is_unspecified or (host.is_loopback and not is_worker_local):
        return "its host is not an address of one of the worker's machines"
    return None


def _parse(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
