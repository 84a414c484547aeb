"""One module for each family of models. It reads a config, composes shared layers, and names its tensors.

A module is found by being in this folder, and must define FAMILY. It may not import torch.
"""

import pkgutil
from importlib import import_module

from transom import TransomError
from transom.services.models.family import Family


def families_by_model_type() -> dict[str, Family]:
    families: dict[str, Family] = {}
    for module in pkgutil.iter_modules(__path__):
        family: Family = import_module(f"{__name__}.{module.name}").FAMILY
        for model_type in family.architectures:
            assert model_type not in families, f"two families claim {model_type}"
            families[model_type] = family
    return families


def find_family(model_type: str) -> Family:
    families = families_by_model_type()
    if model_type not in families:
        raise TransomError(f"model_type {model_type!r} is not supported; these are: {', '.join(sorted(families))}")
    return families[model_type]
