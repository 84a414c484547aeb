"""The connector that docs/store.md gives as its example."""

import re
from pathlib import Path


def write_documented_plugin(folder):
    """Write its files, each of which has its name in its first line."""
    page = (Path(__file__).parents[2] / "docs/store.md").read_text()
    files = re.findall(r"```(?:python|toml)\n# (\S+)\n(.*?)```", page, re.DOTALL)
    assert [name for name, _ in files] == ["folder_store.py", "pyproject.toml"]
    folder.mkdir(exist_ok=True)
    for name, text in files:
        (folder / name).write_text(text)
    return folder
