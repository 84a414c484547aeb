"""`make gpu-check` keeps to the time that it promises. CI runs the check itself, with `--cpu`."""

import re
from pathlib import Path

from check_gpu import GROUPS, PARTS, SECONDS_FOR_A_GROUP, parts_named

MANUAL = Path(__file__).parents[1] / "docs" / "gpu.md"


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
