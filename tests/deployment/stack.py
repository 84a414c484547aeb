"""The CPU compose file's services as local processes, with their own commands, environments and health checks.

It runs in network and mount namespaces of its own, where their names, ports and paths can all be as in the file.
"""

import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import httpx

from support.checkpoints import random_prompt
from support.dockerfile import CHECKOUT
from support.reference import assert_right
from support.servers import Process, Service, metrics
from support.valkey import find_server
from support.waiting import eventually

model, folder = map(Path, sys.argv[1:])
services = json.loads((folder / "compose.json").read_text())["services"]
ROLES = ("router", "context", "generation")


def answer_every_name_with_loopback(server):
    while True:
        query, client = server.recvfrom(512)
        question = query[12 : query.index(0, 12) + 5]
        record = b"\xc0\x0c\0\1\0\1\0\0\0\x3c\0\4\x7f\0\0\1" * (question[-4:-2] == b"\0\1")
        server.sendto(query[:2] + b"\x81\x80\0\1\0" + bytes([bool(record)]) + bytes(4) + question + record, client)


def start(role):
    # Each mount's target becomes a path here. Named volumes are shared, as under Docker.
    text = json.dumps(services[role]["environment"])
    [config] = (each for each in services[role]["volumes"] if each["type"] == "bind")
    content = Path(config["source"]).read_text()
    for volume in (each for each in services[role]["volumes"] if each["type"] == "volume"):
        (folder / volume["source"]).mkdir(exist_ok=True)
        content = content.replace(f" {volume['target']}/", f" {folder / volume['source']}/")
    (folder / f"{role}.yaml").write_text(content)
    environment = {
        name: value
        for name, value in json.loads(text.replace(config["target"], f"{folder}/{role}.yaml")).items()
        if value
    }
    tiny = {"TRANSOM_MODEL": str(model), "TRANSOM_TOKENS_PER_BLOCK": "4", "TRANSOM_MAX_LOCAL_PREFILL_LENGTH": "0"}
    return Process(*services[role]["command"], env=os.environ | environment | tiny)


def is_healthy(role):
    kind, program, *arguments = services[role]["healthcheck"]["test"]
    assert (kind, program, processes[role].poll()) == ("CMD", "python", None)
    return not subprocess.run([sys.executable, *arguments], capture_output=True).returncode


def as_in_valkeys_container(command):
    program, *arguments = command
    return [Path(find_server()).with_name(program), *arguments]


def is_store_healthy():
    kind, *command = services["valkey"]["healthcheck"]["test"]
    assert kind == "CMD"
    return not subprocess.run(as_in_valkeys_container(command), env=services["valkey"]["environment"]).returncode


def every_query_has_data():
    service.complete(random_prompt(40, 0) + random_prompt(60, os.urandom(4)), 8)
    empty.clear()
    for file in CHECKOUT.glob("deploy/grafana/dashboards/*.json"):
        for target in (target for panel in json.loads(file.read_text())["panels"] for target in panel["targets"]):
            query = {"query": target["expr"].replace("$__rate_interval", "1m")}
            results = prometheus.get("/api/v1/query", params=query).raise_for_status().json()["data"]["result"]
            if not results or not all(math.isfinite(float(each["value"][1])) for each in results):
                empty.append(target["expr"])
    return not empty


for command in (
    "link set lo up",
    "link add eth0 type veth peer eth1",
    "addr add 10.77.0.2/24 dev eth0",
    "link set eth0 up",
    "link set eth1 up",
):
    subprocess.run(["ip", *command.split()], check=True)
(folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
subprocess.run(["mount", "--bind", folder / "resolv.conf", "/etc/resolv.conf"], check=True)
(names := socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", 53))
threading.Thread(target=answer_every_name_with_loopback, args=(names,), daemon=True).start()
os.environ["no_proxy"] = "*"

with ExitStack() as stack:
    assert not is_store_healthy()
    stack.enter_context(Process(command=as_in_valkeys_container(services["valkey"]["command"]), cwd=folder))
    eventually(is_store_healthy, "the store is healthy")
    processes = {role: stack.enter_context(start(role)) for role in ROLES}
    options = [f"--config.file={CHECKOUT}/deploy/prometheus/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    stack.enter_context(Process(*options, command=[shutil.which("prometheus")]))
    eventually(lambda: all(map(is_healthy, ROLES)), "all are healthy")
    service, prompt = Service("http://router:8000"), random_prompt(50)
    assert_right(model, prompt, service.answer(prompt))
    assert service.blocks_moved() == {"10": 3, "full": 13}
    assert httpx.get("http://context:8001/info").status_code == 401, "the token should have been made and shared"
    eventually(lambda: metrics("http://context:8001")["kv_store_bytes_total", "written"], "the store has KV")

    prometheus, empty = httpx.Client(base_url="http://prometheus:9090"), []
    try:
        eventually(every_query_has_data, "every query has data")
    finally:
        print("Without data:", empty)
    rules = prometheus.get("/api/v1/rules").json()["data"]["groups"][0]["rules"]
    known = set(prometheus.get("/api/v1/label/__name__/values").json()["data"])
    assert {word for rule in rules for word in re.findall(r"transom_\w+", rule["query"])} <= known
