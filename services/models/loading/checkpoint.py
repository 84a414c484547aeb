"""Finds a model's files: in a folder, or on the Hugging Face hub at one commit."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from transom import TransomError
from transom.services.models.config import read_json

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    commit: str | None
    """None for a model that was given as a folder."""

    def weight_files(self) -> list[Path]:
        """Downloads them first if need be."""
        names = [_SINGLE_FILE]
        if (self.folder / _INDEX_FILE).exists():
            shards = read_json(self.folder / _INDEX_FILE).get("weight_map")
            if not isinstance(shards, dict):
                raise TransomError(f"{_INDEX_FILE} of {self.name} has no weight_map")
            names = sorted(set(map(str, shards.values())))
        if self.commit is not None and not all((self.folder / name).exists() for name in names):
            _download(self.name, self.commit, names, quiet=False)
        for name in names:
            if not (self.folder / name).exists():
                raise TransomError(f"{self.name} has no {name}; weights must be in safetensors files")
        return [self.folder / name for name in names]


def find_checkpoint(model: str, revision: str | None) -> Checkpoint:
    """Fetches the config and the tokenizer, but not yet the weights."""
    if (folder := Path(model).expanduser()).is_dir():
        if revision is not None:
            raise TransomError(f"--revision is for models on the hub, and {model} is a folder")
        checkpoint = Checkpoint(model, folder, None)
    else:
        folder = _download(model, revision, _SMALL_FILES, quiet=True)
        checkpoint = Checkpoint(model, folder, folder.name)
    if not (folder / "config.json").exists():
        raise TransomError(f"{model} has no config.json")
    return checkpoint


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
