"""Workers on separate hosts, found by name and joined by TCP. Run by test_hosts.py, in namespaces of its own."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

from support.checkpoints import random_prompt
from support.reference import assert_right
from support.servers import ALWAYS_REMOTE, TINY, TRANSOM, Process, Service
from support.waiting import eventually

ADDRESSES = {"context": "10.77.0.2", "generation": "10.77.0.3"}


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def make_network(hosts_file, addresses):
    """Make hosts with these names and addresses on one bridge, and put `hosts_file` in the place of /etc/hosts."""
    hosts_file.write_text("")
    subprocess.run(["mount", "--bind", hosts_file, "/etc/hosts"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)
    for command in ("link set lo up", "link add br0 type bridge", "addr add 10.77.0.1/24 dev br0", "link set br0 up"):
        ip(command)
    for host, address in addresses.items():
        ip(f"netns add {host}")
        ip(f"link add to-{host} type veth peer name eth0 netns {host}")
        ip(f"link set to-{host} master br0 up")
        for command in ("link set lo up", f"addr add {address}/24 dev eth0", "link set eth0 up"):
            ip(f"-n {host} {command}")


def start_service(stack, model):
    os.environ |= {"UCX_NET_DEVICES": "eth0", "UCX_TLS": "tcp", "TRANSOM_CLUSTER_TOKEN": "secret"}
    for role, address in ADDRESSES.items():
        options = [*TINY, f"--host={address}", "--transfer-timeout=2"]
        stack.enter_context(Process(role, model, *options, command=["ip", "netns", "exec", role, *TRANSOM]))
    url_flags = [f"--{role}-url=http://{role}.test:8000" for role in ADDRESSES]
    router = stack.enter_context(Process("router", model, "--port=0", ALWAYS_REMOTE, *url_flags))
    return Service(router.wait_for(r"listening at (\S+)")[1])


def assert_workers_are_found_by_name(service, hosts_file):
    def readiness():
        return [(worker["url"], worker["ready"]) for worker in service.workers()]

    # The names appear only now, and one has an address at which nothing listens.
    lines = [f"{address} {role}.test\n" for role, address in ADDRESSES.items()]
    hosts_file.write_text("".join([*lines, "10.77.0.1 context.test\n"]))
    contexts = [("http://10.77.0.1:8000", False), ("http://10.77.0.2:8000", True)]
    generation = ("http://generation.test:8000", True)
    eventually(lambda: readiness() == [*contexts, generation], "they join")

    hosts_file.write_text("".join(lines))
    eventually(lambda: readiness() == [("http://context.test:8000", True), generation], "one leaves")


def bytes_sent_by_context():
    [line] = (line for line in Path("/proc/net/dev").read_text().splitlines() if "to-context:" in line)
    return int(line.split()[1])


def assert_served(service, model, seed, remotely):
    prompt = random_prompt(200, seed)
    failures_before = service.failures()
    bytes_before = bytes_sent_by_context()
    assert_right(model, prompt, service.answer(prompt))
    assert service.failures() - failures_before == (0 if remotely else 1)
    has_sent_kv = bytes_sent_by_context() - bytes_before > 50 * 4096
    assert has_sent_kv == remotely


def main(model, hosts_file):
    make_network(hosts_file, ADDRESSES)
    with ExitStack() as stack:
        service = start_service(stack, model)
        assert_workers_are_found_by_name(service, hosts_file)
        assert_served(service, model, seed=0, remotely=True)

        # While they are isolated, the router still reaches both workers, but they do not reach each other.
        for isolated, remotely in (("on", False), ("off", True)):
            for role in ADDRESSES:
                subprocess.run(["bridge", "link", "set", "dev", f"to-{role}", "isolated", isolated], check=True)
            assert_served(service, model, seed=isolated, remotely=remotely)
            service.assert_clean()
