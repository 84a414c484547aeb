"""`transom serve` with two workers of each role, whose processes a test can kill and freeze."""

import os
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from support.servers import TINY, served
from support.waiting import eventually

TOKEN = "cluster-secret"
OPTIONS = ["--context=2", "--generation=2", "--transfer-timeout=2", "--worker-timeout=3", "--step-timeout=2"]


@contextmanager
def served_fleet(model, *options):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).with_name("hooks")), "TRANSOM_CLUSTER_TOKEN": TOKEN}
    with served(model, *TINY, *OPTIONS, "--max-num-tokens=16", *options, env=environment) as service:
        yield service


def urls_of(service, role):
    return [worker["url"] for worker in service.workers() if worker["role"] == role]


def process_at(service, url):
    """None while it is being restarted."""
    for child in psutil.Process(service.process.pid).children():
        try:
            if any(
                each.status == "LISTEN" and each.laddr.port == urlsplit(url).port for each in child.net_connections()
            ):
                return child
        except psutil.Error:
            continue
    return None


def kill(service, url):
    """Returns once the router knows."""
    process_at(service, url).kill()
    eventually(lambda: not next(each for each in service.workers() if each["url"] == url)["ready"], "it is missed")


def wait_until_whole(service):
    eventually(lambda: all(worker["ready"] for worker in service.workers()), "all workers are ready")


@contextmanager
def frozen(*processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()
