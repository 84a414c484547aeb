"""Follows deploy/Dockerfile without Docker."""

import re
import shutil
from pathlib import Path

CHECKOUT = Path(__file__).parent.parent.parent


def instructions(stage, kind):
    stages = re.split(r"^FROM \S+ AS (\S+)\n", (CHECKOUT / "deploy/Dockerfile").read_text(), flags=re.MULTILINE)
    return re.findall(rf"^{kind} (.*)", stages[stages.index(stage) + 1], re.MULTILINE)


def copy_image_sources(folder):
    """Only what the image gets, so that nothing else in the checkout can stand in for a missing file."""
    folder.mkdir()
    for *sources, target in map(str.split, instructions("source", "COPY")):
        for source in (CHECKOUT / name for name in sources):
            if source.is_dir():
                shutil.copytree(
                    source, folder / target, symlinks=True, ignore=shutil.ignore_patterns("*.egg-info", "__pycache__")
                )
            else:
                shutil.copy(source, folder / target)
