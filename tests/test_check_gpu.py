"""`make gpu-check` keeps to the time that it promises. CI runs the check itself, with `--cpu`."""

import re
from pathlib import Path

import pytest

from check_gpu import GROUPS, GROUPS_OF_PAIRS, PARTS, SECONDS_FOR_A_GROUP, parts_named
from gpu_check import layouts
from gpu_check.setting import Setting
from support.layout_pairs import PAIRS, LayoutPair

MANUAL = Path(__file__).parents[1] / "docs" / "gpu.md"
SECONDS_FOR_A_PAIR = 140


def test_each_groups_limits_add_up_to_no_more_than_is_promised():
    for parts in GROUPS.values():
        assert sum(part.seconds for part in parts.values()) <= SECONDS_FOR_A_GROUP
    assert f"at most {SECONDS_FOR_A_GROUP} seconds" in " ".join(MANUAL.read_text().split())


def test_the_manual_gives_each_part_its_limit():
    documented = re.findall(r"^\| `([\w-]+)` \| (\d+) s \|", MANUAL.read_text(), re.MULTILINE)
    assert documented == [(name, str(part.seconds)) for name, part in PARTS.items()]


def test_groups_and_parts_can_be_named():
    assert parts_named([]) == list(PARTS)
    assert parts_named(["serving", "kernels"]) == ["kernels", *GROUPS["serving"]]
    assert parts_named(["request"]) == ["weights", "request"]


def test_the_groups_of_pairs_have_time_for_all_pairs():
    assert len(PAIRS[::GROUPS_OF_PAIRS]) * SECONDS_FOR_A_PAIR <= SECONDS_FOR_A_GROUP


@pytest.mark.parametrize("gpus", [1, 2, 8])
def test_each_pair_is_checked_or_named_as_skipped(monkeypatch, tmp_path, gpus):
    checked = []
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr(layouts, "check", lambda _, pair, __: checked.append(str(pair)))
    parts = [part for name, part in PARTS.items() if name.startswith("pairs-")]
    rows = [row for part in parts for row in layouts.check_pairs(Setting(tmp_path, is_small=False), *part.arguments)]
    skipped = [name for name, verdict, *_ in rows if verdict.startswith("skipped")]
    assert sorted(checked + skipped) == sorted(map(str, PAIRS))
    assert (bool(checked), bool(skipped)) == (gpus > 1, gpus < 8)


def test_a_pair_that_fails_fails_its_part_after_the_others_have_run(monkeypatch, tmp_path):
    checked = []

    def check(_, pair, __):
        checked.append(pair)
        assert pair != PAIRS[0]

    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    monkeypatch.setattr(layouts, "check", check)
    with pytest.raises(AssertionError, match=re.escape(str(PAIRS[0]))):
        layouts.check_pairs(Setting(tmp_path, is_small=False), 0, 1)
    assert checked == PAIRS


@pytest.mark.parametrize(("gpus", "first"), [(3, 1), (4, 2), (8, 3)])
def test_a_pairs_workers_share_as_few_gpus_as_they_can(gpus, first):
    assert layouts.first_gpus(LayoutPair("gemma3", "pp=3", "tp=2"), gpus) == {"context": 0, "generation": first}
