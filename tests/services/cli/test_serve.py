"""The commands that start servers: how they end, and how they say why they cannot start."""

import os
import re
import signal
import socket
from urllib.parse import urlsplit

import psutil
import pytest

from support.checkpoints import edited_copy
from support.servers import TINY, has_ended, run_transom, served
from support.waiting import eventually


def listening_ports(process):
    return {each.laddr.port for each in process.net_connections() if each.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize("how", ["Ctrl-C", pytest.param("kill -9", marks=pytest.mark.wide)])
def test_serve_says_how_to_use_it_and_takes_its_children_with_it(tiny, how):
    with served(tiny("gpt-neo"), *TINY, "--backend=torch", start_new_session=True) as service:
        assert "Windows: 2 layers with full attention, 2 layers with a 10-token window" in service.process.output
        assert f"curl {service.url}/v1/completions" in service.process.output
        assert set(service.children) == {"router", "context", "generation"}
        # A fork would get neither of them in working order.
        assert not re.search(r"libucp|libcuda\.so", str(psutil.Process(service.process.pid).memory_maps()))
        for role, child in service.children.items():
            assert " ".join(child.cmdline()).split() == ["transom", role]
            assert ("libtorch" in str(child.memory_maps())) == (role != "router")
            # A port that a sibling held open too would not refuse connections once its own process had died.
            url = service.url if role == "router" else service.worker_url(role)
            assert urlsplit(url).port in listening_ports(child)
            others = [psutil.Process(service.process.pid), *(set(service.children.values()) - {child})]
            assert not any(urlsplit(url).port in listening_ports(other) for other in others)
        stream = service.complete("Hi", max_tokens=250, stream=True)
        if how == "Ctrl-C":
            os.killpg(service.process.pid, signal.SIGINT)
            assert service.process.wait() == 0
            assert all(map(has_ended, service.children.values()))
        else:
            service.process.kill()
            eventually(lambda: all(map(has_ended, service.children.values())), "the children have ended")
        stream.close()


def assert_fails_with(result, cause):
    assert result.returncode == 1
    assert re.search(f"Error: .*{cause}", result.stderr), result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("command", [["serve"], ["context", "m"], ["router", "m", "--generation-url=http://localhost"]])
def test_a_port_in_use_is_named(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_fails_with(run_transom(*command, f"--port={port}"), f"port {port}: Address already in use")


def test_an_unknown_or_unsupported_model_is_named(tiny, tmp_path):
    assert_fails_with(run_transom("serve", tmp_path / "missing", "--port=0"), "missing is neither a folder nor a model")
    folder = edited_copy(tiny("llama"), tmp_path / "mamba", model_type="mamba")
    assert_fails_with(run_transom("serve", folder, "--port=0"), "model_type 'mamba' is not supported")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("context:\n  dtype: float16", "their dtype is float16, not float32"),
        pytest.param("context:\n  cluster-token: a", "context workers' cluster_token is not", marks=pytest.mark.wide),
        pytest.param(
            "router:\n  cluster-token: a\ncontext:\n  cluster-token: a",
            "their cluster_token is set, not unset",
            marks=pytest.mark.wide,
        ),
    ],
)
def test_options_that_cannot_pair_are_named_before_anything_starts(tiny, tmp_path, config, cause):
    (tmp_path / "transom.yaml").write_text(config)
    result = run_transom("serve", tiny("llama"), "--port=0", f"--config={tmp_path}/transom.yaml")
    assert_fails_with(result, cause)
    assert "started the" not in result.stderr


@pytest.mark.wide
def test_a_layout_that_cannot_work_is_named_with_its_role(tiny, tmp_path):
    (tmp_path / "transom.yaml").write_text("generation:\n  tensor-parallel-size: 3")
    result = run_transom("serve", tiny("llama"), "--port=0", f"--config={tmp_path}/transom.yaml")
    assert_fails_with(result, "for the generation workers, --tensor-parallel-size 3 does not divide")


OTHER_TRANSPORT_FOR_CONTEXT = """
import os, setproctitle
setproctitle.setproctitle = lambda title: "context" in title and os.environ.update(UCX_TCP_TX_SEG_SIZE="16K")
"""


@pytest.mark.wide
def test_serve_stops_when_the_router_refuses_a_worker(tiny, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(OTHER_TRANSPORT_FOR_CONTEXT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = run_transom("serve", tiny("llama"), "--port=0", *TINY)
    assert_fails_with(result, "the context worker at .* is refused: its UCX_TCP_TX_SEG_SIZE is 16K, not")


def test_serve_stops_when_a_worker_cannot_start(tiny):
    result = run_transom("serve", tiny("llama"), "--port=0", "--context=0", "--kv-cache-size=1KB")
    assert_fails_with(result, "raise --kv-cache-size")
    assert_fails_with(result, "the generation process .* exited with status 1 while starting")
