"""Prints what names a model's KV, on the wire and on disk. The argument is a JSON file of model configs by name."""

import json
import sys
import tempfile
from array import array
from pathlib import Path

import torch  # noqa: F401 - as in a worker. `plan` would block this import after transformers has seen that it works.
from click.testing import CliRunner
from internals import block_key, cli, model_scope, salted

from transom.services.models.config import read_spec


def fingerprints(folder):
    identity = read_spec(folder).identity()
    result = CliRunner().invoke(cli, ["plan", str(folder), "--json"], catch_exceptions=False)
    plan = json.loads(result.stdout)
    scope = model_scope(identity | {"dtype": plan["dtype"], "weights": "0123456789abcdef" * 2})
    salted_scope = salted(scope, b"a tenant")
    return {
        "identity": identity,
        "dtype": plan["dtype"],
        "groups": [f"{each['window']}: {each['layers']} layers, {each['block_bytes']} B" for each in plan["groups"]],
        "scope": scope.hex(),
        "salted scope": salted_scope.hex(),
        "key of a whole block": block_key(array("i", range(64)), 32, salted(scope, b"")).hex(),
        "key of a salted part of a block": block_key(array("i", range(70_000, 70_010)), 4, salted_scope).hex(),
    }


found = {}
with tempfile.TemporaryDirectory() as temporary:
    for name, config in json.loads(Path(sys.argv[1]).read_text()).items():
        folder = Path(temporary, name)
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        try:
            found[name] = fingerprints(folder)
        except Exception as error:
            error.add_note(f"The config is {name}.")
            raise
print(json.dumps(found))
