"""Downloading a checkpoint, by the hub's own client from a small mirror on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import _tree_cache, constants

from transom import TransomError
from transom.services.models.loading.checkpoint import find_checkpoint

MODEL = "maker/model"
COMMIT, OTHER_COMMIT = "a" * 40, "b" * 40


class Mirror(ThreadingHTTPServer):
    """Holds one commit of one model."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Routes)
        self.files = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": b"weights"}
        self.commit = COMMIT
        self.described_commit = None
        self.lists_files = True


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        path, files, commit = urlsplit(self.path).path, self.server.files, self.server.commit
        folder, _, name = path.rpartition("/")
        if MODEL not in path:
            return self.refuse("RepoNotFound")
        if path == f"/api/models/{MODEL}/revision/main":
            return self.answer(json.dumps({"id": MODEL, "sha": self.server.described_commit or commit}).encode())
        if path == f"/api/models/{MODEL}/tree/{commit}":
            if not self.server.lists_files:
                return self.refuse("Forbidden", 403)
            tree = [{"type": "file", "path": at, "size": len(data), "oid": digest(data)} for at, data in files.items()]
            return self.answer(json.dumps(tree).encode())
        if folder not in (f"/{MODEL}/resolve/main", f"/{MODEL}/resolve/{commit}"):
            return self.refuse("RevisionNotFound")
        return self.answer(files[name]) if name in files else self.refuse("EntryNotFound")

    def answer(self, body):
        self.send_response(200)
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("ETag", digest(body))
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body

    def refuse(self, code, status=404):
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()
        return b""


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    with Mirror() as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        # The client reads HF_ENDPOINT and its like only when it is imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("described_commit", [COMMIT, OTHER_COMMIT])
def test_every_file_is_of_the_configs_commit_and_weights_come_only_when_asked_for(mirror, described_commit):
    mirror.described_commit = described_commit
    checkpoint = find_checkpoint(MODEL, None)
    assert checkpoint.commit == COMMIT
    assert {path.name for path in checkpoint.folder.iterdir()} == {"config.json", "tokenizer.json"}
    assert [path.read_bytes() for path in checkpoint.weight_files()] == [b"weights"]


@pytest.mark.parametrize("described_commit", [COMMIT, OTHER_COMMIT])
@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_downloaded_model_opens_offline(mirror, monkeypatch, revision, described_commit):
    mirror.described_commit = described_commit
    weights = find_checkpoint(MODEL, None).weight_files()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    mirror.files.clear()
    assert find_checkpoint(MODEL, revision).weight_files() == weights


def test_a_failure_to_list_a_newer_commit_is_named_and_spoils_no_download(mirror, monkeypatch):
    weights = find_checkpoint(MODEL, None).weight_files()
    mirror.commit, mirror.lists_files = OTHER_COMMIT, False
    assert find_checkpoint(MODEL, COMMIT).weight_files() == weights
    with pytest.raises(TransomError, match="403"):
        find_checkpoint(MODEL, None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_checkpoint(MODEL, None).weight_files() == weights


@pytest.mark.parametrize(
    ("model", "revision", "missing", "message"),
    [
        ("maker/other", None, None, "maker/other is neither a folder nor a model on the Hugging Face hub"),
        ("./no/such/folder", None, None, "is neither a folder nor a model"),
        (MODEL, "v2", None, "the hub did not give it at revision v2"),
        (MODEL, None, "config.json", "maker/model has no config.json"),
        (MODEL, None, "model.safetensors", "maker/model has no model.safetensors"),
    ],
)
def test_what_the_hub_lacks_is_named(mirror, model, revision, missing, message):
    mirror.files.pop(missing, None)
    with pytest.raises(TransomError, match=message):
        find_checkpoint(model, revision).weight_files()


INDEX = {"model.safetensors.index.json": b'{"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}'}
SHARDS = {"a.safetensors": b"a", "b.safetensors": b"b"}
SINGLE = {"model.safetensors": b"whole"}
STRAY = {"consolidated.safetensors": b"stray", "original/model.safetensors": b"stray", "pytorch_model.bin": b"stray"}


@pytest.mark.parametrize("keeps_listings", [True, False])
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (INDEX | SHARDS, SHARDS),
        (INDEX | SHARDS | SINGLE, SINGLE),
        (INDEX | SINGLE, SINGLE),
        (
            INDEX | SHARDS | SINGLE | {"config.json": b'{"transformers_weights": "b.safetensors"}'},
            {"b.safetensors": b"b"},
        ),
    ],
)
def test_only_the_weights_that_transformers_would_load_are_fetched(
    mirror, monkeypatch, files, expected, keeps_listings
):
    if not keeps_listings:
        monkeypatch.setattr(_tree_cache, "is_valid_tree_entries", lambda entries: False)
    mirror.files = {"config.json": b"{}"} | STRAY | files
    checkpoint = find_checkpoint(MODEL, None)
    weights = checkpoint.weight_files()
    assert {path.name: path.read_bytes() for path in weights} == expected
    assert {path for path in checkpoint.folder.rglob("*") if path.suffix != ".json"} == set(weights)
    # `serve` gives its children the folder.
    assert find_checkpoint(str(checkpoint.folder), None).weight_files() == weights
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_checkpoint(MODEL, None).weight_files() == weights


def test_outdated_shards_in_the_cache_are_not_served(mirror, monkeypatch):
    mirror.files = {"config.json": b"{}"} | INDEX | SHARDS | SINGLE
    checkpoint = find_checkpoint(MODEL, None)
    for name, data in SHARDS.items():
        (checkpoint.folder / name).write_bytes(data)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(TransomError, match="the hub did not give it"):
            checkpoint.weight_files()
    assert [path.read_bytes() for path in checkpoint.weight_files()] == [b"whole"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (INDEX | {"config.json": b"{}", "a.safetensors": b"a"}, "maker/model has no b.safetensors, which model"),
        ({"adapter_config.json": b"{}", "adapter_model.safetensors": b"a"}, "maker/model has an adapter_config.json"),
        (SINGLE | {"config.json": b"{}", "adapter_config.json": b"{}"}, "maker/model has an adapter_config.json"),
    ],
)
def test_a_repository_that_cannot_be_served_is_refused_by_name(mirror, files, message):
    mirror.files = files
    with pytest.raises(TransomError, match=message):
        find_checkpoint(MODEL, None).weight_files()


def test_an_adapter_is_refused_by_name_offline_too(mirror, monkeypatch):
    mirror.files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"a"}
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        with pytest.raises(TransomError, match="maker/model has an adapter_config"):
            find_checkpoint(MODEL, None)


def test_a_pinned_commit_opens_offline_once_the_branch_has_moved(mirror, monkeypatch):
    weights = find_checkpoint(MODEL, None).weight_files()
    mirror.commit = OTHER_COMMIT
    assert find_checkpoint(MODEL, None).commit == OTHER_COMMIT
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_checkpoint(MODEL, COMMIT).weight_files() == weights
