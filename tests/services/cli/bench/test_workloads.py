"""What `transom bench load` sends, and when."""

import json
import random
import statistics
from itertools import pairwise

import pytest

from transom import TransomError
from transom.services.cli.bench.workloads import Lengths, Synthetic, Trace


def test_arrivals_are_poisson_and_lengths_follow_their_distributions():
    sessions = Synthetic(4000, 5.0, Lengths("3-6"), Lengths("100~10"), 0, 1, 1, False).sessions(random.Random(0))
    gaps = [later.starts_at - earlier.starts_at for earlier, later in pairwise(sessions)]
    outputs = [each.turns[0].output_tokens for each in sessions]
    spreads = [measure(values) for values in (gaps, outputs) for measure in (statistics.mean, statistics.stdev)]
    assert spreads == pytest.approx([0.2, 0.2, 100, 10], rel=0.05)
    assert {len(each.turns[0].prompt) for each in sessions} == {3, 4, 5, 6}


def test_trace_lines_share_the_blocks_of_the_hash_ids_that_they_share(tmp_path):
    lines = [{"input_length": 600, "output_length": 1, "hash_ids": ids} for ids in ([1, 2], [1])]
    trace = tmp_path / "t.jsonl"
    trace.write_text("\n".join(map(json.dumps, lines)))
    one, other = (session.turns[0].prompt for session in Trace(trace).sessions(random.Random(0)))
    assert one[:512] == other[:512] and one[512:] != other[512:]


def test_a_bad_trace_line_is_named(tmp_path):
    trace = tmp_path / "t.jsonl"
    trace.write_text('\n{"input_length": 5}')
    with pytest.raises(TransomError, match="line 2: output_length"):
        Trace(trace)
