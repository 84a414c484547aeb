"""Builds the wheel, installs it outside the checkout, and has it answer a request.

Its dependencies are borrowed from this environment, whose own editable Transom is hidden.
"""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from support.checkpoints import build_checkpoint, random_prompt
from support.reference import assert_right
from support.servers import TINY, served

CHECKOUT = Path(__file__).parent.parent


def run(*command, **settings):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **settings).stdout.strip()


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    # A copy, so that files left in build/ by an earlier build cannot stand in for missing ones.
    leftovers = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(CHECKOUT, folder / "source", symlinks=True, ignore=leftovers)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, folder / "source")
    shutil.rmtree(folder / "source")

    run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    python = folder / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *folder.glob("*.whl"))
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert Path(run(python, "-c", "import transom; print(transom.__file__)", cwd=folder)).is_relative_to(folder)

    model, prompt = build_checkpoint("gemma3", folder / "model"), random_prompt(50)
    with served(model, *TINY, command=[folder / "env/bin/transom"], cwd=folder) as service:
        assert_right(model, prompt, service.answer(prompt))
        assert service.blocks_moved() == {"10": 3, "full": 13}
print("The installed wheel answered correctly.")
