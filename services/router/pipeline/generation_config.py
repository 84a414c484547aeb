"""The sampling defaults that a model's makers recommend, in its `generation_config.json`."""

import logging
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from transom import TransomError
from transom.proto.codec import first_fault
from transom.services.models.loading.checkpoint import read_json

log = logging.getLogger(__name__)


class GenerationConfig(BaseModel):
    """The values for what a request leaves out. The names are those of the file."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    temperature: float = Field(default=1.0, ge=0)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, gt=0)
    max_new_tokens: int | None = Field(default=None, ge=1)


class _File(GenerationConfig):
    do_sample: bool = True


def read_generation_config(folder: Path) -> GenerationConfig:
    """Read the defaults of the model in `folder`, for `--generation-config auto`."""
    path = folder / "generation_config.json"
    if not path.exists():
        log.warning("--generation-config auto changes nothing, since there is no %s", path)
        return GenerationConfig()

    # transformers writes a null for what is not set.
    given = {name: value for name, value in read_json(path).items() if value is not None}
    try:
        file = _File.model_validate(given)
    except ValidationError as error:
        raise TransomError(f"--generation-config auto cannot use {path}: {first_fault(error)}") from None
    values = file.model_dump(exclude_unset=True, exclude={"do_sample"})
    if not file.do_sample:
        values["temperature"] = 0.0
    log.info("sampling defaults from %s: %s", path, values or "none")
    return GenerationConfig(**values)
