"""The weights' fingerprint is remembered, and is never that of other bytes."""

import hashlib
import mmap
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from support.pair import Pair
from support.waiting import eventually
from transom import TransomError
from transom.services.engine.startup import weights as loading
from transom.services.models.loading.files import fingerprint as module
from transom.services.models.loading.files.fingerprint import Fingerprinter

SIZE = 2 << 20
# No sample of the file covers this byte.
UNSAMPLED = SIZE - 1
# Longer than a tick of the clock by which the kernel stamps files.
TICK_SECONDS = 0.02


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """A file that counts as settled."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(module, "SETTLED_AFTER_SECONDS", 0)
    path = tmp_path / "model.safetensors"
    path.write_bytes(bytes(SIZE))
    time.sleep(TICK_SECONDS)
    return path


@pytest.fixture
def hashed(monkeypatch):
    """The files that have been hashed so far."""
    names = []
    hash_file = Fingerprinter._hash
    monkeypatch.setattr(Fingerprinter, "_hash", lambda *given: names.append(given[-1].name) or hash_file(*given))
    return names


def fingerprint(paths):
    with Fingerprinter() as fingerprinter:
        fingerprinter.start(paths)
        result = fingerprinter.result()
    assert fingerprinter.done_bytes == fingerprinter.total_bytes == sum(path.stat().st_size for path in paths)
    return result


def expected(*paths):
    digests = b"".join(hashlib.sha256(path.read_bytes()).digest() for path in paths)
    return hashlib.sha256(digests).hexdigest()[:32]


def write_byte(path, offset):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"\1", offset)


def freeze_metadata(monkeypatch, path):
    """Have the file system report the file's present metadata, whatever happens to it."""
    status = path.stat()
    monkeypatch.setattr(module, "os", SimpleNamespace(**vars(os) | {"fstat": lambda _: status}))


def test_only_the_files_that_changed_are_hashed_again(weights, hashed):
    other = weights.with_name("other.safetensors")
    other.write_bytes(b"\2" * SIZE)
    paths = [weights, other]
    assert fingerprint(paths) == fingerprint(paths) == expected(*paths)
    assert sorted(hashed) == [str(weights), str(other)]
    write_byte(weights, UNSAMPLED)
    assert fingerprint(paths) == expected(*paths)
    assert hashed[2:] == [str(weights)]


@pytest.mark.parametrize("how", ["in place", "replaced"])
def test_a_change_that_keeps_the_size_and_the_mtime_is_seen(weights, how):
    before = fingerprint([weights])
    status = weights.stat()
    edited = weights if how == "in place" else weights.with_name("draft")
    edited.write_bytes(bytes(UNSAMPLED) + b"\1")
    os.utime(edited, ns=(status.st_atime_ns, status.st_mtime_ns))
    edited.rename(weights)
    assert fingerprint([weights]) == expected(weights) != before


def test_a_change_through_an_open_memory_map_is_seen(weights):
    if subprocess.check_output(["stat", "--file-system", "--format=%T", weights], text=True).strip() == "tmpfs":
        pytest.skip("tmpfs does not track writes through a memory map")
    with weights.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[UNSAMPLED] = 1
        before = fingerprint([weights])
        time.sleep(TICK_SECONDS)
        memory[UNSAMPLED] = 2
    assert fingerprint([weights]) == expected(weights) != before


def test_a_change_within_one_tick_of_a_coarse_clock_is_seen(weights, monkeypatch):
    monkeypatch.setattr(module, "SETTLED_AFTER_SECONDS", 3600)
    freeze_metadata(monkeypatch, weights)
    before = fingerprint([weights])
    write_byte(weights, UNSAMPLED)
    assert fingerprint([weights]) == expected(weights) != before


def test_other_weights_behind_the_same_made_up_metadata_are_seen(weights, monkeypatch):
    freeze_metadata(monkeypatch, weights)
    before = fingerprint([weights])
    write_byte(weights, SIZE // 2)
    assert fingerprint([weights]) == expected(weights) != before


def test_a_damaged_record_is_replaced(weights, hashed, tmp_path):
    fingerprint([weights])
    [record] = (tmp_path / "cache/transom/fingerprints").iterdir()
    intact = record.read_bytes()
    damaged = [b"", intact[:32], intact[:-1], bytes([intact[0] ^ 1]) + intact[1:], intact * 2]
    for content in damaged:
        record.write_bytes(content)
        assert fingerprint([weights]) == expected(weights)
        assert record.read_bytes() == intact
    assert len(hashed) == 1 + len(damaged)


def test_without_a_usable_cache_folder_each_start_hashes(weights, hashed, tmp_path):
    # Unlike a folder's permissions, a file in its place stops root too.
    (tmp_path / "cache").touch()
    assert fingerprint([weights]) == fingerprint([weights]) == expected(weights)
    assert len(hashed) == 2


def test_workers_that_start_together_agree_and_leave_a_good_record(weights, hashed):
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(fingerprint, [[weights]] * 8)) == {expected(weights)}
    hashed.clear()
    assert fingerprint([weights]) == expected(weights)
    assert not hashed


def test_a_file_of_several_chunks_has_the_digest_of_its_bytes(weights):
    weights.write_bytes(os.urandom((9 << 20) + 1))
    assert fingerprint([weights]) == expected(weights)


def test_a_worker_refuses_weights_that_are_replaced_while_it_loads(tiny, tmp_path, monkeypatch):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    load_decoder = loading.load_decoder

    def replace_and_load(*arguments):
        shutil.copy(tiny("llama", seed=1) / "model.safetensors", tmp_path / "new").rename(model / "model.safetensors")
        return load_decoder(*arguments)

    monkeypatch.setattr(loading, "load_decoder", replace_and_load)
    with pytest.raises(TransomError, match=r"model\.safetensors changed while it was being loaded"):
        Pair(model, backend="torch")


def test_a_new_link_or_mode_is_no_change_of_the_weights(weights):
    with Fingerprinter() as fingerprinter:
        fingerprinter.start([weights])
        weights.with_name("backup").hardlink_to(weights)
        weights.chmod(0o444)
        assert fingerprinter.result() == expected(weights)


def test_a_file_that_is_removed_or_cannot_be_read_is_named(weights, tmp_path):
    with pytest.raises(TransomError, match=f"cannot read {tmp_path}: Is a directory"):
        fingerprint([tmp_path])
    with Fingerprinter() as fingerprinter:
        fingerprinter.start([weights])
        weights.unlink()
        with pytest.raises(TransomError, match=f"cannot read {weights}: No such file"):
            fingerprinter.result()


def test_a_start_that_fails_does_not_wait_for_the_digest(weights, tmp_path):
    os.truncate(weights, 1 << 36)
    with Fingerprinter() as fingerprinter:
        fingerprinter.start([weights])
        eventually(lambda: fingerprinter.done_bytes, "hashing has begun")
    assert fingerprinter.done_bytes < fingerprinter.total_bytes
    assert not (tmp_path / "cache").exists()
    weights.unlink()
