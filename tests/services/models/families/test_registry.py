"""How families are found."""

import subprocess
import sys

import pytest

from support.checkpoints import folder_with_config
from transom import TransomError
from transom.services.models import families
from transom.services.models.config import read_spec

NEW_FAMILY = """
from transom.services.models.families import llama
from transom.services.models.family import Family

FAMILY = Family({"helium": "HeliumForCausalLM"}, llama.compose, identity_version=2)
"""


def test_a_file_in_the_folder_is_all_that_a_family_needs(tmp_path, monkeypatch):
    model = folder_with_config(tmp_path / "model", model_type="helium", num_hidden_layers=2)
    with pytest.raises(TransomError, match=r"'helium' is not supported; these are: .*gpt_oss, .*llama, "):
        read_spec(model)

    (tmp_path / "helium.py").write_text(NEW_FAMILY)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    identity = read_spec(model).identity()
    assert (identity["model_type"], identity["version"], identity["windows"]) == ("helium", "2", "(None, None)")


def test_no_family_imports_torch():
    """import-linter cannot follow the registry's imports."""
    code = f"import sys, {families.__name__} as f; print(len(f.families_by_model_type()) > 0, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "False"]
