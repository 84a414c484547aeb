"""`transom serve` with two workers of each role, whose processes a test can kill and freeze."""

import os
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from support.servers import TINY, served
from support.waiting import eventually

TOKEN = "cluster-secret"
AUTHORIZATION = {"Authorization": f"Bearer {TOKEN}"}
OPTIONS = ["--context=2", "--generation=2", "--transfer-timeout=2", "--worker-timeout=3", "--step-timeout=2"]


@contextmanager
def served_fleet(model, *options, **variables):
    """Yield the fleet's Service. Its workers have the faults of hooks/sitecustomize.py, and short timeouts."""
    hooks = Path(__file__).with_name("hooks")
    environment = os.environ | {"PYTHONPATH": str(hooks), "TRANSOM_CLUSTER_TOKEN": TOKEN} | variables
    with served(model, *TINY, *OPTIONS, "--max-num-tokens=16", *options, env=environment) as service:
        yield service


def urls_of(service, role):
    return [worker["url"] for worker in service.workers() if worker["role"] == role]


def request_role(service, url, role):
    """Ask the router, which answers once it sees the worker in that role."""
    return service.http.post("/workers/role", json={"url": url, "role": role}, headers=AUTHORIZATION)


def change_role(service, url, role):
    response = request_role(service, url, role)
    assert response.status_code == 200, response.text


def process_at(service, url):
    """Find the worker's process by its port. There is none while it is being restarted."""
    port = urlsplit(url).port
    children = psutil.Process(service.process.pid).children()
    return next((child for child in children if _listens_on(child, port)), None)


def _listens_on(process, port):
    try:
        connections = process.net_connections()
    except psutil.Error:
        return False
    return any(connection.status == "LISTEN" and connection.laddr.port == port for connection in connections)


def kill(service, url):
    """Kill a worker, and wait until the router has noticed."""

    def is_missed():
        worker = next(worker for worker in service.workers() if worker["url"] == url)
        return not worker["ready"]

    process = process_at(service, url)
    # `serve` can replace a worker between two of the router's polls, so it is held back meanwhile.
    with frozen(psutil.Process(service.process.pid)):
        process.kill()
        eventually(is_missed, "it is missed")


def wait_until_whole(service):
    eventually(lambda: all(worker["ready"] for worker in service.workers()), "all workers are ready")


@contextmanager
def frozen(*processes):
    """Stop the processes with SIGSTOP for the length of the block."""
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()
