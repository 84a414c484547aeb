"""The deployment files, through the tools that read them."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.dockerfile import instructions
from support.valkey import find_server
from transom import __version__
from transom.services.cli.flags import parse_flags
from transom.services.cli.main import transom
from transom.services.engine.options import WorkerOptions
from transom.services.router.options import RouterOptions
from transom.services.server.options import ServerOptions

HERE = Path(__file__).parent
DEPLOY = HERE.parent.parent / "deploy"
OLDEST_COMPOSE = DEPLOY.parent / ".tools/oldest/bin/docker-compose"
GPU_TOLERATION = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]
WITH_STORE = {
    "options": ["--profile=store"],
    "variables": {"STORE_PASSWORD": "open-sesame", "TRANSOM_KV_STORE": "valkey://:open-sesame@valkey"},
}


def compose_config(names, program="docker-compose", options=(), variables=None):
    command = [
        shutil.which(program),
        *(f"--file={DEPLOY / name}" for name in names.split()),
        *options,
        "config",
        "--format=json",
    ]
    result = subprocess.run(command, env=variables or {}, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def parsed(arguments, environment, monkeypatch):
    """What the real CLI makes of a container's command."""
    for name, value in environment.items():
        monkeypatch.setenv(name, value or "")
    role, *rest = arguments
    with transom.commands[role].make_context(role, rest, transom.make_context("transom", [role])) as context:
        own = parse_flags(RouterOptions if role == "router" else WorkerOptions, context.params)
        return context.params, parse_flags(ServerOptions, context.params), own


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("compose.yaml", ["cuda:0", "cuda:1"]),
        ("compose.cpu.yaml", ["cpu", "cpu"]),
        ("compose.4gpu.yaml", ["cuda:0", "cuda:1", "cuda:2", "cuda:3"]),
        ("compose.yaml compose.ranks.yaml", ["cuda:0", "cuda:4"]),
    ],
)
@pytest.mark.parametrize("program", ["docker-compose", OLDEST_COMPOSE], ids=["newest", "oldest"])
def test_each_compose_variant_is_valid(monkeypatch, name, devices, program):
    services, used = json.loads(compose_config(name, program))["services"], []
    assert {name: service["ports"][0]["host_ip"] for name, service in services.items() if "ports" in service} == {
        "router": "127.0.0.1",
        "grafana": "127.0.0.1",
    }
    for service in services.values():
        assert all(Path(each["source"]).exists() for each in service.get("volumes", []) if each["type"] == "bind")
        if "build" in service:
            assert (Path(service["build"]["context"]) / service["build"]["dockerfile"]).exists()
            assert service["build"]["target"] == devices[0].partition(":")[0]
            environment = service["environment"] | {"TRANSOM_CONFIG": str(DEPLOY / "transom.yaml")}
            _, server, options = parsed(service["command"], environment, monkeypatch)
            assert f":{server.port}/health" in service["healthcheck"]["test"][-1]
            if isinstance(options, WorkerOptions):
                used.append(options.device)
                assert service["pid"] == service["ipc"] == "service:namespaces"
                assert ("nvidia" in str(service.get("deploy"))) == (options.device != "cpu")
    assert sorted(used) == devices


@pytest.mark.parametrize("name", ["compose.yaml", "compose.cpu.yaml", "compose.4gpu.yaml"])
@pytest.mark.parametrize("program", ["docker-compose", OLDEST_COMPOSE], ids=["newest", "oldest"])
def test_the_store_is_a_profile_that_only_workers_are_told_of(name, program):
    assert "valkey" not in json.loads(compose_config(name, program))["services"]
    services = json.loads(compose_config(name, program, **WITH_STORE))["services"]
    assert "ports" not in services["valkey"]
    told = {name for name, service in services.items() if service.get("environment", {}).get("TRANSOM_KV_STORE")}
    assert told == {name for name in services if name.startswith(("context", "generation"))}


def test_the_stated_version_of_compose_is_the_oldest_that_is_tested():
    version = subprocess.check_output([OLDEST_COMPOSE, "version", "--short"], text=True).strip().removesuffix(".0")
    for file in (DEPLOY / "compose.cpu.yaml", DEPLOY.parent / "docs/deploy.md"):
        assert f"Docker Compose {version} or later" in file.read_text()


def test_triton_finds_a_driver_that_is_mounted_as_on_gke(tmp_path):
    variables = dict(pair.split("=") for line in instructions("cuda", "ENV") for pair in line.split())
    (tmp_path / "nvidia/lib64").mkdir(parents=True)
    (tmp_path / "nvidia/lib64/libcuda.so.1").touch()
    # The test's own folder stands for /usr/local. Like the image's, the loader's cache lists no driver.
    library_path = variables["LD_LIBRARY_PATH"].replace("/usr/local", str(tmp_path))
    script = (
        "import subprocess; from triton.backends.nvidia import driver; "
        "subprocess.check_output = lambda _: b''; print(*driver.libcuda_dirs())"
    )
    found = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"LD_LIBRARY_PATH": library_path})
    assert found.decode().strip() == str(tmp_path / "nvidia/lib64")


def test_the_cpu_variant_serves_and_prometheus_fills_every_panel(tiny, tmp_path):
    (tmp_path / "compose.json").write_text(compose_config("compose.cpu.yaml", **WITH_STORE))
    find_server()  # If it has to be installed, that needs the network.
    command = [*UNSHARE, sys.executable, "-m", "deployment.stack", tiny("gemma3"), tmp_path]
    subprocess.run(command, check=True, cwd=HERE.parent)


def test_promtool_passes_the_config_and_the_rules():
    subprocess.run(["promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", HERE / "rules_test.yml"], check=True)


def test_dashboards_go_by_the_role_that_a_worker_has_now(tmp_path):
    """Worker a has left the role that it is scraped under, and b is of a release that does not say."""
    series = {
        'transom_requests_running{instance="a", role="context"}': "5",
        'transom_worker_role{instance="a", role="context"}': "0",
        'transom_worker_role{instance="a", role="generation"}': "1",
        'transom_requests_running{instance="b", role="context"}': "2",
    }
    panels = json.loads((DEPLOY / "grafana/dashboards/service.json").read_text())["panels"]
    [running, _] = next(panel["targets"] for panel in panels if panel["title"] == "Requests in workers")
    expected = [{"labels": '{role="generation"}', "value": 5}, {"labels": '{role="context"}', "value": 2}]
    test = {
        "input_series": [{"series": name, "values": value} for name, value in series.items()],
        "promql_expr_test": [{"expr": running["expr"], "exp_samples": expected}],
    }
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"tests": [test]}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)


def test_the_dashboard_files_are_current():
    writer = runpy.run_path(DEPLOY / "grafana/write_dashboards.py")
    files = {file.stem: json.loads(file.read_text()) for file in DEPLOY.glob("grafana/dashboards/*")}
    assert files == {name: writer["dashboard"](name) for name in writer["DASHBOARDS"]}
    [source] = yaml.safe_load((DEPLOY / "grafana/provisioning/datasources/prometheus.yaml").read_text())["datasources"]
    assert source.items() >= writer["SOURCE"].items()


def test_the_kubernetes_manifests_render_validate_and_fit_together(tmp_path, monkeypatch):
    rendered = subprocess.check_output(["kubectl", "kustomize", DEPLOY / "kubernetes"], text=True)
    (tmp_path / "all.yaml").write_text(rendered)
    subprocess.run(
        [Path(sys.executable).with_name("kubernetes-validate"), "--strict", tmp_path / "all.yaml"], check=True
    )
    # The validator passes unknown kinds, bad quantities and labels that match nothing.
    objects = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(rendered)}
    [config] = (each for (kind, _), each in objects.items() if kind == "ConfigMap")
    assert len(objects) == 3 * 3 + 2
    policy = objects["NetworkPolicy", "transom-workers"]["spec"]
    for role in ("router", "context", "generation"):
        deployment, service, budget = (
            objects[kind, f"transom-{role}"]["spec"] for kind in ("Deployment", "Service", "PodDisruptionBudget")
        )
        labels, pod = deployment["template"]["metadata"]["labels"], deployment["template"]["spec"]
        assert (
            labels == deployment["selector"]["matchLabels"] == service["selector"] == budget["selector"]["matchLabels"]
        )
        assert labels.items() >= policy["ingress"][0]["from"][0]["podSelector"]["matchLabels"].items()
        assert (service.get("clusterIP") == "None") == (role in policy["podSelector"]["matchExpressions"][0]["values"])
        [container] = pod["containers"]
        assert container["image"] == f"transom:{__version__}"
        assert container["envFrom"][0]["configMapRef"]["name"] == config["metadata"]["name"]
        assert all(re.fullmatch(r"\d+(Gi)?", amount) for amount in container["resources"]["requests"].values())
        # The cache volume is on the node's disk, where a pod that uses more than it requested is evicted first.
        assert "ephemeral-storage" in container["resources"]["requests"]
        needs_gpu = "nvidia.com/gpu" in container["resources"].get("limits", {})
        assert needs_gpu == (role != "router") == (GPU_TOLERATION in pod.get("tolerations", []))
        flags, server, _ = parsed(container["args"], config["data"], monkeypatch)
        assert server.port == container["ports"][0]["containerPort"] == service["ports"][0]["port"]
        assert server.drain_timeout + 10 < pod["terminationGracePeriodSeconds"]
        if role == "router":
            assert flags["context_url"] + flags["generation_url"] == (
                "http://transom-context:8000",
                "http://transom-generation:8000",
            )
