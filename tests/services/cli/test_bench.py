"""`transom bench`: what it sends, and how it sums up."""

import json
import random
import statistics
from itertools import pairwise

import pytest
from click.testing import CliRunner

from support.servers import free_port
from transom import TransomError
from transom.services.cli.bench.client import Outcome
from transom.services.cli.bench.load import Goal, Run
from transom.services.cli.bench.workloads import Lengths, Synthetic, Trace
from transom.services.cli.main import transom


@pytest.fixture
def bench(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(transom, ["bench", *map(str, arguments), f"--json={tmp_path}/out.json"])
        if result.exception:
            raise result.exception
        return [side["median"] for side in json.loads((tmp_path / "out.json").read_text())], result.output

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
    assert "Gap between tokens" in (tmp_path / "plot.svg").read_text()
    [chats], _ = bench(*workload, "--prompt-tokens=4", "--turns=3")
    assert chats["requests"] == 12 and chats["of them cached"] > chats["prompt tokens"] / 3


def test_a_trace_is_played_at_its_times_and_summed_up_by_label(bench, service, tmp_path):
    lines = [
        {"timestamp": 5000, "input_length": 50, "output_length": 2, "hash_ids": [7], "label": "a"},
        {"timestamp": 5400, "prompt": "Hi", "output_length": 1, "label": "b"},
    ]
    (trace := tmp_path / "t.jsonl").write_text("\r\n\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    [figures], _ = bench("load", service.url, f"--trace={trace}")
    assert figures["prompt tokens"] == 53 and figures["time for all, s"] >= 0.39
    assert {"a gap p99, ms", "b first token mean, ms"} <= figures.keys() and "b gap p99, ms" not in figures
    trace.write_text(
        "\n".join(json.dumps({"input_length": 600, "output_length": 1, "hash_ids": ids}) for ids in ([1, 2], [1]))
    )
    one, other = (each.turns[0].prompt for each in Trace(trace).sessions(random.Random(0)))
    assert one[:512] == other[:512] and one[512:] != other[512:]
    trace.write_text('\n{"input_length": 5}')
    with pytest.raises(TransomError, match="line 2: output_length"):
        Trace(trace)


def test_arrivals_are_poisson_and_lengths_follow_their_distributions():
    sessions = Synthetic(4000, 5.0, Lengths("3-6"), Lengths("100~10"), 0, 1, 1, False).sessions(random.Random(0))
    gaps = [later.starts_at - earlier.starts_at for earlier, later in pairwise(sessions)]
    outputs = [each.turns[0].output_tokens for each in sessions]
    spreads = [measure(values) for values in (gaps, outputs) for measure in (statistics.mean, statistics.stdev)]
    assert spreads == pytest.approx([0.2, 0.2, 100, 10], rel=0.05)
    assert {len(each.turns[0].prompt) for each in sessions} == {3, 4, 5, 6}


def test_percentiles_and_goodput():
    arrivals = [[0.1, 0.11, 0.12], [0.9, 0.91, 0.92], [0.2, 0.21, 0.71]]
    outcomes = [Outcome(0, each, usage={"completion_tokens": 3}) for each in arrivals] + [Outcome(0, error="broken")]
    figures = Run([("", each) for each in outcomes], 2.0).figures(Goal(500, 100))
    expected = {"errors": 1, "output tokens/s": 4.5, "first token p50, ms": 200, "gap p50, ms": 10, "gap p90, ms": 255}
    assert {name: figures[name] for name in expected} == pytest.approx(expected)
    assert figures["good requests/s (first token 500 ms, gaps 100 ms)"] == 0.5


def test_the_transfer_alone_is_set_beside_its_baselines(bench):
    (ours, baselines), _ = bench("transfer", "--pages=4", "--repeats=1")
    assert len(ours) == 2 and ours.keys() == baselines.keys() and min(ours.values()) > 0


def test_a_refusal_and_a_missing_server_are_named(bench, service):
    with pytest.raises(TransomError, match=r"answered 400.*maximum context length"):
        bench("load", service.url, "--requests=1")
    with pytest.raises(TransomError, match="Cannot connect"):
        bench("rates", f"http://127.0.0.1:{free_port()}")
