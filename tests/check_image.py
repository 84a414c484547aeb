"""Runs the Dockerfile's install steps for the CPU in an empty environment, and has the result answer a request."""

import subprocess
import tempfile
from pathlib import Path

from support.checkpoints import build_checkpoint, random_prompt
from support.dockerfile import copy_image_sources, instructions
from support.reference import assert_right
from support.servers import TINY, served

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    copy_image_sources(folder / "source")
    for command in instructions("source", "RUN") + instructions("install-cpu", "RUN"):
        # torch comes from wherever this machine's pip gets it.
        command = command.replace("/opt/transom", f"{folder}/env").replace("--index-url $TORCH_INDEX", "")
        subprocess.run(command, shell=True, check=True, cwd=folder / "source")
    model, prompt = build_checkpoint("gemma3", folder / "model"), random_prompt(50)
    with served(model, *TINY, "--device=cpu", command=[folder / "env/bin/transom"], cwd=folder) as service:
        assert_right(model, prompt, service.answer(prompt))
print("The image's install steps give a Transom that answers correctly.")
