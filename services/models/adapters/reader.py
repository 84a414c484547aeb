"""Reads an adapter from PEFT's files, and checks it against the model. This module imports no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from transom import TransomError
from transom.services.models.adapters.adapter import Adapter, Update
from transom.services.models.adapters.config import LoraConfig, parse_config
from transom.services.models.adapters.files import (
    WEIGHTS_FILE,
    Entry,
    find_folder,
    read_header,
    read_raw_config,
    read_tensors,
)
from transom.services.models.adapters.targets import HEAD, Targets
from transom.services.models.loading.checkpoint import Checkpoint, read_json
from transom.services.models.spec import ModelSpec

_TENSOR_NAME = re.compile(r"base_model\.model\.(?P<module>.+?)\.(?P<part>lora_.+|(base_layer\.)?(weight|bias))")
_A = "lora_A.weight"
_B = "lora_B.weight"
_BASE_WEIGHTS = ("weight", "base_layer.weight")
_MOST_CAUSE_CHARACTERS = 2000


class _Pair(NamedTuple):
    """The names of an update's tensors."""

    a: str
    b: str
    scale: float


@dataclass
class _Contents:
    """What a file's tensors are for."""

    pairs: dict[str, _Pair] = field(default_factory=dict)
    in_towers: list[str] = field(default_factory=list)
    base_copies: dict[str, str] = field(default_factory=dict)


def read_adapter(source: str, checkpoint: Checkpoint, spec: ModelSpec, max_rank: int) -> Adapter:
    """Read an adapter from its folder or its name on the hub, or refuse it by naming what is wrong."""
    has_towers = not {"vision_config", "audio_config"}.isdisjoint(read_json(checkpoint.folder / "config.json"))
    try:
        return _read(source, Targets(spec, has_towers), max_rank)
    except (TransomError, OSError) as error:
        raise refusal(source, str(error)) from None


def refusal(source: str, cause: str) -> TransomError:
    """The cause may quote the files, and goes to the log and the wire."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in cause[:_MOST_CAUSE_CHARACTERS])
    return TransomError(f"the adapter {source} cannot be used: {shown}")


def _read(source: str, targets: Targets, max_rank: int) -> Adapter:
    folder = find_folder(source)
    raw_config = read_raw_config(folder)
    config = parse_config(raw_config)
    with (folder / WEIGHTS_FILE).open("rb") as file:
        header = read_header(file)
        contents = _sort_tensors(header.entries, config, targets, max_rank)
        tensors, digest = read_tensors(file, header, raw_config)
    return Adapter(
        digest,
        updates={name: Update(tensors[a], tensors[b], scale) for name, (a, b, scale) in contents.pairs.items()},
        # Training on text alone leaves a tower's B at zero.
        changes_towers=any(tensors[name].any() for name in contents.in_towers if name.endswith(_B)),
        base_copies={name: tensors[stored] for name, stored in contents.base_copies.items()},
    )


def _sort_tensors(entries: Mapping[str, Entry], config: LoraConfig, targets: Targets, max_rank: int) -> _Contents:
    contents = _Contents()
    for name, entry in entries.items():
        module, part = _split(name)
        matrix = targets.find(module)
        vocabulary = matrix if matrix is not None and matrix.name == HEAD else targets.find_embedding(module)
        if part in (_A, _B) and targets.is_in_a_tower(module):
            contents.in_towers.append(name)
        elif part in _BASE_WEIGHTS and vocabulary is not None:
            _check_shape(name, entry, (vocabulary.outputs, vocabulary.inputs))
            contents.base_copies[vocabulary.name] = name
        elif matrix is None and not part.startswith("lora_embedding"):
            raise targets.refusal(name, module)
        elif matrix is None or part not in (_A, _B):
            raise TransomError(f"its tensor {name} is not supported, only {_A} and {_B} of linear layers")
        else:
            rank = _checked_rank(name, module, config, max_rank)
            _check_shape(name, entry, (rank, matrix.inputs) if part == _A else (matrix.outputs, rank))
            pair = _pair_of(name.removesuffix(part), entries, config.scale_of(module))
            if contents.pairs.setdefault(matrix.name, pair) != pair:
                raise TransomError(f"its tensor {name} is for the same layer as {contents.pairs[matrix.name].a}")
    if not contents.pairs:
        raise TransomError("it has no tensor for a layer of the text model")
    return contents


def _split(name: str) -> tuple[str, str]:
    match = _TENSOR_NAME.fullmatch(name)
    if match is None:
        raise TransomError(f"its tensor {name} is not named as PEFT does: base_model.model.MODULE.{_A}")
    return match["module"], match["part"]


def _checked_rank(name: str, module: str, config: LoraConfig, max_rank: int) -> int:
    if excluding := config.field_that_leaves_out(module):
        raise TransomError(f"its tensor {name} is for a layer that its config's {excluding} leaves out")
    rank = config.rank_of(module)
    if rank > max_rank:
        raise TransomError(f"its tensor {name} has rank {rank}, and --max-lora-rank is {max_rank}")
    return rank


def _check_shape(name: str, entry: Entry, shape: tuple[int, int]) -> None:
    if entry.shape != shape:
        raise TransomError(f"its tensor {name} has shape {entry.shape}, but its config and the model's say {shape}")


def _pair_of(prefix: str, entries: Mapping[str, Entry], scale: float) -> _Pair:
    pair = _Pair(prefix + _A, prefix + _B, scale)
    for name in (pair.a, pair.b):
        if name not in entries:
            raise TransomError(f"it has only one tensor of a pair: {name} is missing")
    return pair
