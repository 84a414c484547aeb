"""Connectors from other packages: the one in the docs, and those that are broken in each way."""

import subprocess
import sys
import threading
import tomllib

import pytest

from support.plugins import write_documented_plugin
from support.waiting import PATIENCE_SECONDS, eventually
from transom import TransomError
from transom.connector import ENTRY_POINT_GROUP, KvConnector
from transom.services.kvstore import client as client_module
from transom.services.kvstore import opening

ENTRIES = {b"a": b"first", b"b": b"second"}
URL = "odd://me:sesame@place"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution with these entry points on the path. Its modules go in `tmp_path`."""

    def write_metadata(name, connectors):
        metadata = tmp_path / f"{name}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        lines = [f"{scheme} = {target}" for scheme, target in connectors.items()]
        (metadata / "entry_points.txt").write_text("\n".join([f"[{ENTRY_POINT_GROUP}]", *lines]))
        monkeypatch.syspath_prepend(tmp_path)

    yield write_metadata
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


class InMemory(KvConnector):
    def __init__(self):
        self.values = {}

    def exists(self, keys):
        return [key in self.values for key in keys]

    def get(self, keys):
        return [self.values.get(key) for key in keys]

    def put(self, items):
        self.values.update((item.key, item.value) for item in items)


def test_the_interface_imports_neither_torch_nor_redis():
    script = "import sys, transom.connector; assert not {'torch', 'redis', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_documented_plugin_works(tmp_path, install, client_of):
    project = tomllib.loads((write_documented_plugin(tmp_path) / "pyproject.toml").read_text())["project"]
    install("folder_store", project["entry-points"][ENTRY_POINT_GROUP])
    assert client_of(f"folder://{tmp_path}").store(ENTRIES)
    assert client_of(f"folder://{tmp_path}").fetch(ENTRIES | {b"absent": b""}) == ENTRIES
    with pytest.raises(TransomError, match="failed to start: ValueError: write the URL as folder:///PATH"):
        client_of("folder://relative")
    with pytest.raises(TransomError, match="no connector for s3://, only for folder, redis, rediss, valkey, valkeys"):
        client_of("s3://bucket")


WHOLE_CLASS = "from transom.connector import *\nclass Odd(KvConnector):\n exists = get = put = None\n"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import not_installed", "cannot be imported: ModuleNotFoundError: No module named 'not_installed'"),
        ("def (", "cannot be imported: .*SyntaxError"),
        ("raise SystemExit(3)", "cannot be imported: SystemExit: 3"),
        ("", "cannot be imported: AttributeError"),
        ("Odd = print", "is not a subclass of transom.connector.KvConnector"),
        ("from transom.connector import KvConnector as Odd", "failed to start: TypeError: .*abstract.*exists"),
        (WHOLE_CLASS + " def __init__(self, url, _): raise OSError(url)", "failed to start: OSError: odd://place$"),
    ],
)
def test_a_broken_plugin_is_named_at_the_start(tmp_path, install, client_of, source, cause):
    (tmp_path / "odd_store.py").write_text(source)
    install("odd", {"odd": "odd_store:Odd"})
    with pytest.raises(TransomError, match=f"--kv-store: the connector for odd://, odd_store:Odd, {cause}"):
        client_of(URL)


def test_a_plugin_that_hangs_at_the_start_or_has_a_rival_is_named(tmp_path, install, client_of, monkeypatch):
    (tmp_path / "hung_store.py").write_text("import threading; threading.Event().wait()")
    install("hung", {"odd": "hung_store:Odd"})
    monkeypatch.setattr(opening, "MOST_LOADING_SECONDS", 0.01)
    with pytest.raises(TransomError, match="hung_store:Odd, has not started"):
        client_of(URL)
    install("rival", {"odd": "rival:Odd", "redis": "rival:Odd"})
    with pytest.raises(TransomError, match="hung_store:Odd and rival:Odd each claim odd://"):
        client_of(URL)
    assert opening.find_connector("redis").attr == "ValkeyConnector"


class Unprintable(BaseException):
    def __str__(self):
        raise RuntimeError


def raising(error):
    def method(*_):
        raise error

    return method


@pytest.mark.parametrize(
    ("get", "logged"),
    [
        (raising(SystemExit(f"{URL} refused\nsesame")), "SystemExit: odd://place refused ***"),
        (raising(Unprintable()), "Unprintable"),
        (lambda keys: None, "get gave a bad result: TypeError"),
        (lambda keys: ["text"] * len(keys), "get gave a bad result: TypeError"),
        (lambda keys: (1 / 0 for _ in keys), "get gave a bad result: ZeroDivisionError"),
        (lambda keys: [None], "get did not give one result for each key"),
        (lambda keys: iter(lambda: None, 0), "get did not give one result for each key"),
    ],
)
def test_whatever_a_plugin_raises_or_returns_is_a_miss(client_of, caplog, get, logged):
    connector = InMemory()
    client = client_of(URL, connector)
    assert client.store(ENTRIES)
    connector.get = get
    assert client.fetch(ENTRIES) == {}
    assert client.counts("get") == {"error": 2}
    assert logged in caplog.text and "sesame" not in caplog.text
    connector.get = lambda keys: [bytearray(connector.values[key]) for key in keys]
    eventually(lambda: client.fetch(ENTRIES) == ENTRIES, "the store is used again")


def test_a_plugin_that_hangs_holds_up_no_read_and_no_shutdown(client_of, monkeypatch):
    monkeypatch.setattr(client_module, "FLUSH_SECONDS", 0.01)
    monkeypatch.setattr(client_module, "_CLOSING_SECONDS", 0.01)
    connector, release = InMemory(), threading.Event()
    connector.get = connector.put = connector.close = lambda *_: release.wait()
    try:
        assert client_of(URL, connector, timeout=0.05).fetch(ENTRIES) == {}
        client, endings = client_of(URL, connector), []
        cancelled, open_read = client.read({b"a": 1}), client.read({b"b": 1})
        assert client.write(b"a", b"kv", on_end=endings.append)
        assert cancelled.cancel() and client.counts("get") == {"dropped": 1}
        client.close()
        assert open_read.result(0) == {} and endings == [False]
        assert client.read({b"a": 1}).done() and not client.write(b"a", b"kv")
    finally:
        release.set()


def test_closing_waits_for_the_writes(client_of, monkeypatch):
    monkeypatch.setattr(client_module, "FLUSH_SECONDS", PATIENCE_SECONDS)
    connector = InMemory()
    client = client_of(URL, connector)
    assert all(client.write(b"%d" % index, bytes(1 << 20)) for index in range(20))
    client.close()
    assert len(connector.values) == 20
