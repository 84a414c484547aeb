"""Reads a drafter's config into a DrafterSpec, or refuses by name what cannot draft for the target."""

from pathlib import Path

from transom import TransomError
from transom.services.models.config import read_spec
from transom.services.models.drafters.eagle3_config import is_eagle, read_eagle3
from transom.services.models.drafters.mtp_config import read_mtp
from transom.services.models.drafters.spec import DrafterSpec, ModelMethod
from transom.services.models.layers.specs import RecurrentSpec
from transom.services.models.loading.checkpoint import read_json
from transom.services.models.loading.tokenizer import load_tokenizer
from transom.services.models.spec import ModelSpec


def read_drafter(
    method: ModelMethod, target: ModelSpec, target_folder: Path, folder: Path | None, by_type_alone: bool = False
) -> DrafterSpec:
    """`folder` is the drafter's, which MTP does not have. `by_type_alone` is for sizing, and needs only configs."""
    if method == "mtp":
        if folder is not None and folder.resolve() != target_folder.resolve():
            raise TransomError("the method mtp drafts with the target's own checkpoint, and takes no other model")
        return read_mtp(target, read_json(target_folder / "config.json"))

    assert folder is not None
    try:
        if method == "eagle3":
            return read_eagle3(target, folder)
        drafter = _read_draft_model(target, folder, by_type_alone)
        if not by_type_alone:
            _check_tokenizer(target_folder, folder)
        return drafter
    except TransomError as error:
        raise TransomError(f"{folder} cannot draft by the method {method}: {error}") from None


def _read_draft_model(target: ModelSpec, folder: Path, by_type_alone: bool) -> DrafterSpec:
    """Its vocabulary may be padded to another size than the target's."""
    if is_eagle(read_json(folder / "config.json")):
        raise TransomError("it is an EAGLE head, not a whole model; the method for EAGLE-3 is eagle3")
    model = read_spec(folder, by_type_alone)
    if any(isinstance(mixer, RecurrentSpec) for mixer in model.decoder.mixers):
        raise TransomError("it has recurrent layers, which cannot take back a rejected draft")
    if model.decoder.learned_positions and model.max_positions < target.max_positions:
        raise TransomError(f"it has learned {model.max_positions} positions, and the target has {target.max_positions}")
    return DrafterSpec("draft_model", target, model)


def _check_tokenizer(target_folder: Path, folder: Path) -> None:
    """Added tokens may differ, as they do between a base model and its tunings. That only costs a few drafts."""
    files = [each / "tokenizer.json" for each in (target_folder, folder)]
    if all(file.exists() for file in files) and files[0].read_bytes() == files[1].read_bytes():
        return
    targets, own = _ordinary_tokens(target_folder), _ordinary_tokens(folder)
    for token in sorted(targets.keys() & own.keys()):
        if targets[token] != own[token]:
            raise TransomError(
                f"its tokenizer is not the target's: token {token} is {own[token]!r}, and there {targets[token]!r}"
            )


def _ordinary_tokens(folder: Path) -> dict[int, str]:
    tokenizer = load_tokenizer(folder).backend_tokenizer
    added = tokenizer.get_added_tokens_decoder()
    return {token: text for text, token in tokenizer.get_vocab().items() if token not in added}
