"""The values of `--lora-modules`: `NAME=PATH`, or vLLM's `{"name": NAME, "path": PATH}`."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, model_validator

from transom import TransomError
from transom.proto.adapters import MOST_ADAPTERS, AdapterName, AdapterPath

_FORMS = 'must be NAME=PATH, or JSON such as {"name": "sql", "path": "/adapters/sql"}'


def _absolute_if_here(path: str) -> str:
    """The path travels to other processes, whose working directory may be another."""
    with suppress(OSError, RuntimeError):
        folder = Path(path).expanduser()
        if folder.exists():
            return str(folder.absolute())
    return path


class LoraModule(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: AdapterName
    path: Annotated[AdapterPath, AfterValidator(_absolute_if_here)]

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except TransomError as error:
            raise TransomError(f"--lora-modules {self.name}: {error}") from None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value.lstrip().startswith("{"):
            return _from_json(value)
        name, equals, path = value.partition("=")
        if not equals:
            raise ValueError(_FORMS)
        return {"name": name.strip(), "path": path.strip()}


def _from_json(text: str) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError(_FORMS) from None
    fields.pop("base_model_name", None)  # It only labels the adapter, and one model is served.
    if fields.keys() != {"name", "path"}:
        raise ValueError(_FORMS)
    return fields


def _check_together(modules: tuple[LoraModule, ...]) -> tuple[LoraModule, ...]:
    if len(modules) > MOST_ADAPTERS:
        raise ValueError(f"these are {len(modules)} adapters, and the limit is {MOST_ADAPTERS}")
    for name, count in Counter(module.name for module in modules).items():
        if count > 1:
            raise ValueError(f"the name {name!r} is given twice")
    return modules


LoraModules = Annotated[tuple[LoraModule, ...], AfterValidator(_check_together)]


def check_adapter_names(modules: tuple[LoraModule, ...], model_name: str) -> None:
    if any(module.name == model_name for module in modules):
        raise TransomError(f"--lora-modules: {model_name!r} is the name of the base model")
