"""The subcommands of `transom bench`, against a real server."""

import json

import pytest
from click.testing import CliRunner

from support.servers import free_port
from transom import TransomError
from transom.services.cli.main import transom


@pytest.fixture
def bench(tmp_path):
    """Run a subcommand, and return each side's medians and the printed table."""

    def run(*arguments):
        result = CliRunner().invoke(transom, ["bench", *map(str, arguments), f"--json={tmp_path}/out.json"])
        if result.exception:
            raise result.exception
        sides = json.loads((tmp_path / "out.json").read_text())
        return [side["median"] for side in sides], result.output

    return run


def test_rates_are_given_for_each_server_with_their_ratio(bench, service):
    workload = ["--prompt-tokens=64", "--output-tokens=8", "--streams=3", "--repeats=1"]
    (first, second), table = bench("rates", service.url, f"{service.url}/v1/", *workload)
    assert list(first) == ["prefill of 64, tokens/s", "decode of 3, tokens/s"]
    assert all(f"{first[name] / second[name]:.4g}" in table for name in first)


def test_shared_prefixes_and_later_turns_find_the_cache(bench, service, tmp_path):
    workload = ["load", service.url, "--requests=4", "--concurrency=1", "--output-tokens=3"]
    # Even a full cache keeps the windows two blocks before the end of a prompt.
    [plain], _ = bench(*workload, "--prompt-tokens=8", "--prefix-tokens=40", f"--plot={tmp_path}/plot.svg")
    assert (plain["requests"], plain["errors"], plain["prompt tokens"]) == (4, 0, 192)
    assert 120 <= plain["of them cached"] < 135
    assert "Inter-token latency (ITL)" in (tmp_path / "plot.svg").read_text()
    [chats], _ = bench(*workload, "--prompt-tokens=4", "--turns=3")
    assert chats["requests"] == 12 and chats["of them cached"] > chats["prompt tokens"] / 3


def test_a_trace_is_played_at_its_times_and_summed_up_by_label(bench, service, tmp_path):
    lines = [
        {"timestamp": 5000, "input_length": 50, "output_length": 2, "hash_ids": [7], "label": "a"},
        {"timestamp": 5400, "prompt": "Hi", "output_length": 1, "label": "b"},
    ]
    trace = tmp_path / "t.jsonl"
    trace.write_text("\r\n\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    [figures], table = bench("load", service.url, f"--trace={trace}")
    assert figures["prompt tokens"] == 53 and figures["time for all, s"] >= 0.39
    assert {"a gap p99, ms", "b first token mean, ms"} <= figures.keys() and "b gap p99, ms" not in figures
    assert "a ITL p99, ms" in table and "b TTFT mean, ms" in table


def test_the_transfer_alone_is_set_beside_its_baselines(bench):
    (ours, baselines), _ = bench("transfer", "--pages=4", "--repeats=1")
    assert len(ours) == 2 and ours.keys() == baselines.keys() and min(ours.values()) > 0


def test_a_refusal_and_a_missing_server_are_named(bench, service):
    with pytest.raises(TransomError, match=r"answered 400.*maximum context length"):
        bench("load", service.url, "--requests=1")
    with pytest.raises(TransomError, match="Cannot connect"):
        bench("rates", f"http://127.0.0.1:{free_port()}")
