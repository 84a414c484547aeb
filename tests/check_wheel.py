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
from support.dockerfile import copy_image_sources
from support.reference import assert_right
from support.servers import TINY, served


def run(*command, **settings):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **settings).stdout.strip()


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    copy_image_sources(folder / "source")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, folder / "source")
    shutil.rmtree(folder / "source")

    run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    python = folder / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *folder.glob("*.whl"))
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert Path(run(python, "-c", "import transom; print(transom.__file__)", cwd=folder)).is_relative_to(folder)
    assert len(list(packages.glob("transom/services/router/text/templates/built_in/*.jinja"))) == 2
    run(python, "-c", "import transom.connector, transom.services.kvstore.valkey", cwd=folder)

    model, prompt = build_checkpoint("gemma3", folder / "model"), random_prompt(50)
    with served(model, *TINY, command=[folder / "env/bin/transom"], cwd=folder) as service:
        assert_right(model, prompt, service.answer(prompt))
        assert service.blocks_moved() == {"10": 3, "full": 13}
        assert "<title>Transom</title>" in service.http.get("/").text
print("The installed wheel answered correctly.")
