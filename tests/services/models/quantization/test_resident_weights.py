"""What a real worker holds in memory, against what `transom plan` says."""

import json
import re
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from support.noise import awq, fp8, moe_checkpoint, nvfp4, wide
from support.servers import Forked
from transom.services.cli.main import transom

pytestmark = pytest.mark.wide

# A fork has imported torch before `transom` tells its threads not to spin. On busy cores, two load for minutes.
SMALL_WORKER = ["--port=0", "--kv-cache-size=4MiB", "--threads=1"]


def held_and_planned(model, options):
    """The worker's anonymous memory, which leaves out libraries and the checkpoint's files."""
    with Forked("generation", model, *SMALL_WORKER, *options) as worker:
        worker.wait_for("ready at")
        memory = psutil.Process(worker.pid).memory_info()
    plan = json.loads(CliRunner().invoke(transom, ["plan", str(model), "--json", *options]).stdout)
    return memory.rss - memory.shared, plan["weight_bytes"]


@pytest.mark.parametrize(("linear", "options"), [(fp8, []), (nvfp4, []), (awq, []), (wide, ["--quantization=int8"])])
def test_a_workers_weights_take_what_was_planned(tmp_path, linear, options):
    small = moe_checkpoint(tmp_path / "small", 2, 128, linear)
    held_and_planned(small, options)  # A start that compiles kernels holds more.
    held_before, planned_before = held_and_planned(small, options)
    held, planned = held_and_planned(moe_checkpoint(tmp_path / "large", 40, 1024, linear), options)
    assert held - held_before == pytest.approx(planned - planned_before, rel=0.05)


def peaks_and_planned(model):
    """The most that each rank has had resident, with the pages of files, and what the plan gives for one rank."""
    options = ["--tensor-parallel-size=2"]
    with Forked("generation", model, *SMALL_WORKER, *options) as worker:
        worker.wait_for("ready at")
        followers = [child for child in psutil.Process(worker.pid).children() if "rank" in " ".join(child.cmdline())]
        statuses = [Path(f"/proc/{rank.pid}/status").read_text() for rank in (worker, *followers)]
    plan = json.loads(CliRunner().invoke(transom, ["plan", str(model), "--json", *options]).stdout)
    return [int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10 for status in statuses], plan["weight_bytes"]


def test_no_rank_ever_holds_much_more_than_its_share(tmp_path):
    small = moe_checkpoint(tmp_path / "small", 2, 128, fp8)
    peaks_and_planned(small)  # A start that compiles kernels holds more.
    peaks_before, planned_before = peaks_and_planned(small)
    peaks, planned = peaks_and_planned(moe_checkpoint(tmp_path / "large", 200, 512, fp8))
    growth = [peak - before for peak, before in zip(peaks, peaks_before, strict=True)]
    assert growth == pytest.approx([planned - planned_before] * 2, rel=0.15)
