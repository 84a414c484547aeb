"""How `transom bench load` sums up a run."""

import pytest

from transom.services.cli.bench.client import Outcome
from transom.services.cli.bench.load import Run, Slo
from transom.services.cli.bench.report import row_label


def test_percentiles_and_goodput():
    token_times = [[0.1, 0.11, 0.12], [0.9, 0.91, 0.92], [0.2, 0.21, 0.71]]
    outcomes = [Outcome(0, each, usage={"completion_tokens": 3}) for each in token_times] + [Outcome(0, error="broken")]
    figures = Run([("", each) for each in outcomes], 2.0).figures(Slo(500, 100))
    expected = {"errors": 1, "output tokens/s": 4.5, "first token p50, ms": 200, "gap p50, ms": 10, "gap p90, ms": 255}
    assert {name: figures[name] for name in expected} == pytest.approx(expected)
    assert figures["good requests/s (first token 500 ms, gaps 100 ms)"] == 0.5


def test_the_table_says_ttft_and_itl_and_leaves_a_label_as_it_is():
    outcome = Outcome(0, [0.1, 0.2], usage={"completion_tokens": 2})
    figures = Run([("gap year", outcome)], 1.0).figures(Slo(500, 0.5))
    labels = {row_label(key) for key in figures}
    assert {"gap year TTFT mean, ms", "gap year ITL p99, ms", "goodput, requests/s (TTFT 500 ms, ITL 0.5 ms)"} <= labels
