"""Usage, in tests/: ../.venv/bin/python -m compat.recording COMMIT"""

import json
import re
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from compat.fleets import Servers, worker_identity
from compat.recording.config_files import write_config_files
from compat.recording.disk_cache import record_disk_cache
from compat.recording.model_configs import WRITTEN_OUT
from compat.routes import list_plan_keys, list_routes
from compat.scraping import list_metrics
from compat.trees import COMPAT, archive_of, released_tree


def record(commit, scratch):
    archive = archive_of(commit)
    folder = COMPAT / commit
    prepare(folder)
    (scratch / "tree").mkdir()
    tree = released_tree(commit, archive, scratch / "tree")

    def save(name, content):
        (folder / f"{name}.json").write_text(as_json(content) + "\n")

    for name in ("flags", "python_names", "messages", "ucx_framing"):
        save(name, tree.probe(name))

    save("model_configs", tree.probe("tiny_checkpoints", scratch / "checkpoints") | WRITTEN_OUT)
    save("fingerprints", tree.probe("fingerprints", folder / "model_configs.json"))

    checkpoint = folder / "checkpoint"
    tree.probe("small_checkpoint", checkpoint)
    save("plan_keys", list_plan_keys(tree, checkpoint))
    write_config_files(tree, folder / "config_files")
    save("options", tree.probe("options", "config_files", cwd=folder))

    with ExitStack() as stack:
        servers = Servers(tree, checkpoint, scratch / "disk_cache", stack)
        save("disk_requests", record_disk_cache(servers, scratch / "disk_cache", folder / "disk_cache"))
        save("worker_identity", worker_identity(servers.worker("generation")))
        save("metrics", list_metrics(servers))
        save("routes", list_routes(servers))


def prepare(folder):
    """Leaves only internals.py. A new release takes today's, so record it before anything moves."""
    adapter = folder / "internals.py"
    text = (adapter if adapter.exists() else COMPAT / "today/internals.py").read_text()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    adapter.write_text(text)


def as_json(value, indent=""):
    """Whatever is short stays on one line, which keeps the files small and fit for grep."""
    line = json.dumps(value)
    if len(line) <= 160 or not isinstance(value, dict):
        return line
    items = [f"{indent} {json.dumps(key)}: {as_json(item, indent + ' ')}" for key, item in value.items()]
    return "{\n" + ",\n".join(items) + f"\n{indent}}}"


if len(sys.argv) != 2 or not re.fullmatch(r"[0-9a-f]{7,40}", sys.argv[1]):
    sys.exit(__doc__)
with tempfile.TemporaryDirectory() as temporary:
    record(sys.argv[1], Path(temporary))
