"""The host and disk tiers, with real files."""

import hashlib
import struct
import threading

import pytest

from support.checkpoints import random_prompt
from support.pair import TIMEOUT, Pair
from support.reference import assert_right
from support.servers import TINY, metrics, served
from transom import TransomError
from transom.kvcache import Keys, Layout, Tier
from transom.proto.identity import model_scope
from transom.proto.tokens import token_buffer
from transom.services.engine.offload.disk import DiskStore
from transom.services.kvcache.keys import salted
from transom.services.kvcache.tiers import Entry, Fetch
from transom.services.models.config import read_spec

PAGE_BYTES = 2 * 2 * 4 * 24 * 4
PROMPTS = [random_prompt(42, seed) for seed in range(8)]


@pytest.fixture
def model(tiny):
    return tiny("gemma2")


def with_disk(model, folder, **options):
    sizes = {"kv_cache_size": 30 * PAGE_BYTES, "disk_cache_size": "1MiB"}
    return Pair(model, disk_cache_path=folder, **sizes | options)


def cycle(model, pair, prompts=PROMPTS, **fields):
    reused = []
    for prompt in prompts:
        client = pair.submit(prompt, max_tokens=2, **fields)
        pair.run()
        assert_right(model, prompt, client.answer)
        reused.append(client.outputs[0].reused_tokens)
    pair.assert_clean()
    return reused


def stop(pair):
    for side in (pair.context, pair.generation):
        side.runner.block_copier.disk._lock.close()


@pytest.mark.parametrize("remote", [True, False])
def test_more_prompts_than_the_device_holds_come_back_from_both_tiers(model, backend, tmp_path, remote):
    pair = with_disk(model, tmp_path, backend=backend, host_cache_size=60 * PAGE_BYTES)
    assert not any(cycle(model, pair, remote=remote))
    assert cycle(model, pair, PROMPTS[::-1], remote=remote) == [41] * 8
    assert all(pair.generation.engine.cache.reused_blocks.values())
    edited = [prompt[:40] + [1] * 5 for prompt in PROMPTS]
    assert cycle(model, pair, edited, remote=remote) == [40] * 8
    assert pair.context.engine.cache.reused_blocks[Tier.DISK] or not remote


def test_many_requests_at_once_share_the_tiers(model, tmp_path):
    pair = with_disk(model, tmp_path, kv_cache_size=45 * PAGE_BYTES, host_cache_size=30 * PAGE_BYTES)
    clients = [pair.submit(prompt, max_tokens=12, remote=i % 3 > 0) for i, prompt in enumerate(PROMPTS * 3)]
    pair.run()
    for client in clients:
        assert_right(model, client.prompt, client.answer)
    assert pair.generation.engine.cache.reused_blocks[Tier.DISK]
    pair.assert_clean()


def test_pages_are_not_asked_for_until_evicted_blocks_have_left(model):
    pair = Pair(model, kv_cache_size=30 * PAGE_BYTES, host_cache_size="1MiB")
    cycle(model, pair, PROMPTS[:1])
    pair.submit(PROMPTS[1])
    engine = pair.generation.engine
    step = engine.schedule(0)
    assert step.moves and not engine.link_actions
    engine.apply(step, pair.generation.runner.run(step), 0)
    assert engine.link_actions


def test_files_stay_within_the_quota_also_when_it_shrinks(model, tmp_path):
    for quota in (100_000, 40_000):
        pair = with_disk(model, tmp_path, disk_cache_size=quota)
        pair.run()
        for _ in range(2):
            used = sum(file.stat().st_size for file in pair.generation.runner.block_copier.disk.folder.iterdir())
            assert used <= quota
            cycle(model, pair)
        assert used > 0.9 * quota
        stop(pair)


@pytest.mark.wide
def test_entries_outlast_a_killed_service_and_other_weights_never_see_them(tiny, model, tmp_path):
    options = [f"--kv-cache-size={30 * PAGE_BYTES}", "--disk-cache-size=1MiB", f"--disk-cache-path={tmp_path}"]
    pair = with_disk(model, tmp_path)
    cycle(model, pair)
    stop(pair)
    assert not any(cycle(tiny("gemma2", 1), with_disk(tiny("gemma2", 1), tmp_path)))
    with served(model, *TINY, *options) as service:
        assert_right(model, PROMPTS[0], service.answer(PROMPTS[0]))
        assert service.complete(PROMPTS[1]).usage.prompt_tokens_details.cached_tokens == 41
        assert metrics(service.worker_url("generation"))["kv_reused_blocks_total", "disk"] == 2 * (11 + 3)
        service.assert_clean()


def swapped(file):
    others = (each for each in file.parent.glob(f"*{file.name[-5:]}") if each != file)
    return min(others).read_bytes()


DAMAGE = {
    "a flipped bit": lambda file: file.write_bytes((data := file.read_bytes())[:-1] + bytes([data[-1] ^ 1])),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:200]),
    "another block": lambda file: file.write_bytes(swapped(file)),
    "a later format": lambda file: file.write_bytes(b"TRKV\x02" + file.read_bytes()[5:]),
    "gone": lambda file: file.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_a_log_line(model, tmp_path, caplog, damage):
    pair = with_disk(model, tmp_path)
    cycle(model, pair, PROMPTS[:3])
    for file in sorted(tmp_path.rglob("*.kv"), reverse=True):
        DAMAGE[damage](file)
    assert cycle(model, pair, PROMPTS[:1])[0] < 41
    assert "is recomputed" in caplog.text


def test_a_full_disk_is_a_miss_and_a_log_line(model, tmp_path, caplog, monkeypatch):
    pair = with_disk(model, tmp_path)
    open_file = type(tmp_path).open
    monkeypatch.setattr(
        type(tmp_path),
        "open",
        lambda path, mode="r", **more: open_file(type(path)("/dev/full") if mode == "wb" else path, mode, **more),
    )
    assert not any(cycle(model, pair, PROMPTS[:3] * 2))
    assert "No space left on device" in caplog.text


def test_a_prefix_that_is_larger_than_the_backlog_is_written_whole(model, tmp_path, monkeypatch):
    monkeypatch.setattr("transom.services.engine.offload.disk.MOST_UNWRITTEN_BYTES", 1)
    assert cycle(model, with_disk(model, tmp_path), PROMPTS[:3] * 2) == [0, 0, 0, 41, 41, 41]


def test_a_disk_that_hangs_holds_up_no_stream_and_is_given_up(model, tmp_path):
    pair, recovered = with_disk(model, tmp_path), threading.Event()
    cycle(model, pair, PROMPTS[:3], remote=False)
    disk = pair.generation.runner.block_copier.disk
    disk._jobs.put(recovered.wait)
    disk.wait = lambda: None
    waiting, other = pair.submit(PROMPTS[0], remote=False), pair.submit(random_prompt(5), remote=False)
    pair.run()
    assert other.answer.tokens and not waiting.outputs
    pair.wait(TIMEOUT)
    assert_right(model, PROMPTS[0], waiting.answer)
    recovered.set()


def test_a_path_that_cannot_be_used_is_named(model, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TransomError, match=r"--disk-cache-path .* cannot be used"):
        with_disk(model, tmp_path / "file")


def test_format_1_still_opens(model, tmp_path):
    """Users keep these files across releases, so neither a name nor a byte here may change."""
    scope = model_scope(read_spec(model).identity() | {"dtype": "float32", "weights": "0"})
    key = Keys(token_buffer([1, 2, 3, 4, 5]), 4, salted(scope, b"salt")).prefix_key(5)
    assert key.hex() == "09aa39cc5df96992c92dc39dad503ae311830cf66385af5ea27f50473725605c"
    fingerprint, payload = hashlib.sha256(scope + b"(1, 1, 2, 4, 1)").digest(), bytes(range(8))
    fields = b"TRKV" + struct.pack("<I", 1) + fingerprint + key + struct.pack("<I", 0)
    (folder := tmp_path / fingerprint.hex()[:16] / "context-0").mkdir(parents=True)
    (folder / f"{key.hex()}-0.kv").write_bytes(fields + hashlib.sha256(fields + payload).digest() + payload)
    disk = DiskStore(tmp_path, "context", scope, Layout([None], 1, 1, 1, 4))
    disk.fetch(fetch := Fetch(disk.entries()), lambda: None)
    disk.wait()
    assert fetch.payloads == {Entry(0, key): payload}
