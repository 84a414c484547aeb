"""`make gpu-check` keeps to the time that it promises. CI runs the check itself, with `--cpu`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from check_gpu import GROUPS, PARTS, SECONDS_FOR_A_GROUP, SECONDS_FOR_A_PAIR, groups_of, parts_named, verdict_on
from gpu_check import layouts
from gpu_check.setting import Setting
from support.layout_pairs import PAIRS, LayoutPair

MANUAL = Path(__file__).parents[1] / "docs" / "gpu.md"


def test_each_groups_limits_add_up_to_no_more_than_is_promised():
    for parts in GROUPS.values():
        assert sum(part.seconds for part in parts.values()) <= SECONDS_FOR_A_GROUP
    assert f"at most {SECONDS_FOR_A_GROUP} seconds" in " ".join(MANUAL.read_text().split())


def test_the_manual_gives_each_part_its_limit():
    documented = re.findall(r"^\| `([\w-]+)` \| (\d+) s \|", MANUAL.read_text(), re.MULTILINE)
    limits = [(re.sub(r"^pairs-\d+$", "pairs-N", name), str(part.seconds)) for name, part in PARTS.items()]
    assert documented == list(dict.fromkeys(limits))


def test_groups_and_parts_can_be_named():
    assert parts_named([]) == list(PARTS)
    assert parts_named(["serving", "kernels"]) == ["kernels", *GROUPS["serving"]]
    assert parts_named(["request"]) == ["weights", "request"]


@pytest.mark.parametrize("count", [1, 16, 17])
def test_the_groups_have_time_for_any_number_of_pairs(count):
    parts = [part for group in groups_of(range(count)).values() for part in group.values()]
    assert [pair for part in parts for pair in part.arguments[0]] == list(range(count))
    assert all(len(part.arguments[0]) * SECONDS_FOR_A_PAIR <= part.seconds for part in parts)


def test_the_pairs_can_be_listed_where_transom_is_not_installed():
    subprocess.run([sys.executable, "-ESc", "import support.layout_pairs"], cwd=Path(__file__).parent, check=True)


@pytest.mark.parametrize(("gpus", "verdict"), [(1, "skipped"), (2, r"passed \d+ and skipped \d+"), (4, "passed")])
def test_each_pair_is_checked_or_named_as_skipped(monkeypatch, tmp_path, gpus, verdict):
    checked = []
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr(layouts, "check", lambda _, pair, __: checked.append(str(pair)))
    parts = [part for name, part in PARTS.items() if name.startswith("pairs-")]
    rows = [row for part in parts for row in layouts.check_pairs(Setting(tmp_path, is_small=False), *part.arguments)]
    skipped = [name for name, outcome, *_ in rows if outcome.startswith("skipped")]
    assert sorted(checked + skipped) == sorted(map(str, PAIRS))
    assert (bool(checked), bool(skipped)) == (gpus > 1, gpus < 4)
    assert re.fullmatch(verdict, verdict_on(rows))


def test_a_pair_that_fails_fails_its_part_after_the_others_have_run(monkeypatch, tmp_path):
    checked = []

    def check(_, pair, __):
        checked.append(pair)
        assert pair != PAIRS[0]

    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    monkeypatch.setattr(layouts, "check", check)
    with pytest.raises(AssertionError, match=re.escape(str(PAIRS[0]))):
        layouts.check_pairs(Setting(tmp_path, is_small=False), PAIRS)
    assert checked == PAIRS


@pytest.mark.parametrize(("gpus", "first"), [(3, 1), (4, 2), (8, 3)])
def test_a_pairs_workers_share_as_few_gpus_as_they_can(gpus, first):
    assert layouts.first_gpus(LayoutPair("gemma3", "pp=3", "tp=2"), gpus) == {"context": 0, "generation": first}
