"""Finds a model's files: in a folder, or on the Hugging Face hub at one commit."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import get_cached_repo_tree, hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    EntryNotFoundError,
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm
from safetensors import SafetensorError, safe_open

from transom import TransomError

# DeepSeek V4's encoder is only read as text, and never run.
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "tiktoken.model", "encoding/encoding_dsv4.py"]
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Checkpoint:
    """A model's files on this machine. The weights of a model on the hub are fetched only when they are asked for."""

    name: str
    folder: Path
    commit: str | None
    """None for a model that was given as a folder."""

    def weight_files(self) -> list[Path]:
        """Return the safetensors files that transformers would load, after downloading them if need be."""
        chosen = read_json(self.folder / "config.json").get("transformers_weights")
        if chosen is not None:
            return self._chosen_files(str(chosen))
        single = self.folder / _SINGLE_FILE
        index = self.folder / _INDEX_FILE
        # Saving a model whole leaves the index of an earlier, sharded save in place. So the single file comes first.
        self._download_missing([_SINGLE_FILE])
        if single.is_file() and not _is_a_shard(single, index):
            return [single]
        if not index.is_file():
            raise TransomError(f"{self.name} has no {_SINGLE_FILE}; weights must be in safetensors files")
        return self._shards(index)

    def _chosen_files(self, name: str) -> list[Path]:
        field = "the config's transformers_weights"
        if not name.endswith((".safetensors", ".safetensors.index.json")):
            raise TransomError(f"{field} is {name!r}; weights must be in safetensors files")
        [path] = self._fetch([name], named_by=field)
        return self._shards(path) if name.endswith(".json") else [path]

    def _shards(self, index: Path) -> list[Path]:
        return self._fetch(sorted(set(_read_weight_map(index).values())), named_by=index.name)

    def _fetch(self, names: list[str], named_by: str) -> list[Path]:
        for name in names:
            # Links are not followed, since every file in the hub's cache is one.
            if Path(name).is_absolute() or os.pardir in Path(os.path.normpath(name)).parts:
                raise TransomError(f"{named_by} names {name!r}, which is outside the folder of {self.name}")
        self._download_missing(names)
        for name in names:
            if not (self.folder / name).is_file():
                raise TransomError(f"{self.name} has no {name}, which {named_by} names")
        return [self.folder / name for name in names]

    def _download_missing(self, names: list[str]) -> None:
        if self.commit is None:
            return
        missing = {name for name in names if not (self.folder / name).exists()}
        # Where the client has kept the commit's listing, do not ask for what the hub lacks.
        with suppress(CachedRepoTreeNotFoundError):
            missing &= {file.path for file in get_cached_repo_tree(self.name, revision=self.commit)}
        if missing:
            with hub_errors(self.name, self.commit):
                snapshot_download(self.name, revision=self.commit, allow_patterns=sorted(missing))


def _read_weight_map(index: Path) -> dict[str, str]:
    """Return the name of the file that holds each tensor."""
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise TransomError(f"{index} has no weight_map")
    return {tensor: str(file) for tensor, file in weight_map.items()}


def _is_a_shard(path: Path, index: Path) -> bool:
    """Whether the index lists a file with just the tensors that it holds, which an outdated index does not."""
    try:
        listed = {tensor for tensor, file in _read_weight_map(index).items() if file == path.name}
        with safe_open(path, "numpy") as file:
            return listed == set(file.keys())
    except (TransomError, SafetensorError, OSError):
        return False


def find_checkpoint(model: str, revision: str | None) -> Checkpoint:
    """Find a model by its folder or its name on the hub. This fetches the config and the tokenizer, not the weights."""
    folder = Path(model).expanduser()
    commit = None
    if not folder.is_dir():
        with hub_errors(model, revision):
            folder = _download_small_files(model, revision)
        commit = folder.name
    elif revision is not None:
        raise TransomError(f"--revision is for models on the hub, and {model} is a folder")
    if (folder / ADAPTER_CONFIG).exists():
        raise _adapter_refusal(model, folder)
    if not (folder / "config.json").exists():
        raise TransomError(f"{model} has no config.json")
    return Checkpoint(model, folder, commit)


def _adapter_refusal(model: str, folder: Path) -> TransomError:
    problem = f"{model} has an {ADAPTER_CONFIG}, so it is an adapter and not a model"
    advice = f"serve its base model, with --lora-modules NAME={model}"
    if (folder / "config.json").exists():
        advice += f"; or, to serve the weights without the adapter, use a folder that has no {ADAPTER_CONFIG}"
    return TransomError(f"{problem}: {advice}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise TransomError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise TransomError(f"{path} does not hold a JSON object")
    return content


class NoProgress(tqdm):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]


def _download_small_files(model: str, revision: str | None) -> Path:
    """Return the folder that they are in, which is named after the commit."""
    download = partial(snapshot_download, model, allow_patterns=_SMALL_FILES, tqdm_class=NoProgress)
    try:
        # The config settles the commit, since a mirror's description of a model can name one that it cannot list.
        config = hf_hub_download(model, "config.json", revision=revision, dry_run=True)
    except EntryNotFoundError:
        # The other files may tell what it is instead, such as an adapter.
        return Path(download(revision=revision))
    folder = download(revision=config.commit_hash)
    # This moves the cache's branch, which offline use follows, and so it waits until the commit's listing has come.
    hf_hub_download(model, "config.json", revision=revision, tqdm_class=NoProgress)
    return Path(folder)


@contextmanager
def hub_errors(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except GatedRepoError:
        raise TransomError(f"{model} is gated: accept its terms on huggingface.co and set HF_TOKEN") from None
    except (HFValidationError, RepositoryNotFoundError):
        raise TransomError(f"{model} is neither a folder nor a model on the Hugging Face hub") from None
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        at = "" if revision is None else f" at revision {revision}"
        cause = " ".join(str(error.__cause__ or error).split())
        raise TransomError(f"{model} is not a folder, and the hub did not give it{at}: {cause}") from None
