"""Finds a model's files: in a folder, or on the Hugging Face hub at one commit."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from transom import TransomError

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    """A model's files on this machine. The weights of a model on the hub are fetched only when they are asked for."""

    name: str
    folder: Path
    commit: str | None
    """None for a model that was given as a folder."""

    def weight_files(self) -> list[Path]:
        """Return the paths of the safetensors files, after downloading them if need be."""
        names = self._weight_file_names()
        paths = [self.folder / name for name in names]
        if self.commit is not None and not all(path.exists() for path in paths):
            _download(self.name, self.commit, names, quiet=False)
        for name in names:
            if not (self.folder / name).exists():
                raise TransomError(f"{self.name} has no {name}; weights must be in safetensors files")
        return paths

    def _weight_file_names(self) -> list[str]:
        index = self.folder / _INDEX_FILE
        if not index.exists():
            return [_SINGLE_FILE]
        weight_map = read_json(index).get("weight_map")
        if not isinstance(weight_map, dict):
            raise TransomError(f"{_INDEX_FILE} of {self.name} has no weight_map")
        return sorted({str(name) for name in weight_map.values()})


def find_checkpoint(model: str, revision: str | None) -> Checkpoint:
    """Find a model by its folder or its name on the hub. This fetches the config and the tokenizer, not the weights."""
    folder = Path(model).expanduser()
    commit = None
    if not folder.is_dir():
        folder = _download(model, revision, _SMALL_FILES, quiet=True)
        commit = folder.name
    elif revision is not None:
        raise TransomError(f"--revision is for models on the hub, and {model} is a folder")
    if not (folder / "config.json").exists():
        raise TransomError(f"{model} has no config.json")
    return Checkpoint(model, folder, commit)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise TransomError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise TransomError(f"{path} does not hold a JSON object")
    return content


class _NoProgress(tqdm):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]


def _download(model: str, revision: str | None, patterns: list[str], quiet: bool) -> Path:
    progress = _NoProgress if quiet else None
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, tqdm_class=progress))
    except GatedRepoError:
        raise TransomError(f"{model} is gated: accept its terms on huggingface.co and set HF_TOKEN") from None
    except (HFValidationError, RepositoryNotFoundError):
        raise TransomError(f"{model} is neither a folder nor a model on the Hugging Face hub") from None
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        at = "" if revision is None else f" at revision {revision}"
        cause = " ".join(str(error.__cause__ or error).split())
        raise TransomError(f"{model} is not a folder, and the hub did not give it{at}: {cause}") from None
