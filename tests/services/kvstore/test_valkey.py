"""The client and the connector on a real valkey-server, healthy and not."""

import logging
import random
from hashlib import sha256

import pytest
import trustme

from support.servers import free_port
from support.valkey import valkey_server
from support.waiting import eventually
from transom.services.cli.doctor.store import check_store
from transom.services.engine.options import WorkerOptions
from transom.services.kvstore.envelope import name_of, seal
from transom.services.kvstore.valkey import PIECE_BYTES

ENTRIES = {bytes([index]): random.Random(index).randbytes(1000) for index in range(1, 9)}


def findings(url):
    return list(check_store(WorkerOptions(kv_store=url, kv_store_timeout=60).kv_store_settings))


def test_an_entry_is_as_the_docs_describe_it(valkey, client_of):
    assert client_of(valkey.url).store({b"\xab": b"payload"})
    preamble = b"TRKS\1\0\0\0"
    digest = sha256(preamble + b"transom-1-ab\0payload").digest()
    assert valkey.client.get("transom-1-ab") == preamble + digest + b"payload"


def test_another_client_finds_entries_of_any_size_and_does_not_send_them_again(valkey, client_of):
    sizes = [0, 1, PIECE_BYTES - 41, PIECE_BYTES - 40, PIECE_BYTES - 39, 2 * PIECE_BYTES + 5, *[10] * 600]
    entries = {b"%d" % index: random.Random(index).randbytes(size) for index, size in enumerate(sizes)}
    assert client_of(valkey.url).store(entries)
    other = client_of(valkey.url)
    assert other.exists([*entries, b"absent"]).result() == set(entries)
    assert other.fetch(entries | {b"absent": b"?"}) == entries
    assert other.store(entries)
    assert other.counts("exists") == other.counts("get") == {"hit": len(sizes), "miss": 1}
    assert other.counts("put") == {"present": len(sizes)}
    assert valkey.client.info("commandstats")["cmdstat_set"]["calls"] == len(sizes)


def test_a_corrupt_entry_is_a_miss_and_is_overwritten(valkey, client_of, caplog):
    client, server = client_of(valkey.url), valkey.client
    assert client.store(ENTRIES)
    flipped, cut, longer, swapped, newer, resized, listed, whole = names = list(map(name_of, ENTRIES))
    server.setbit(flipped, 4000, 1 - server.getbit(flipped, 4000))
    server.set(cut, server.get(cut)[:7])
    server.append(longer, b"\0")
    server.set(swapped, server.get(whole))
    server.setrange(newer, 4, b"\2")
    server.set(resized, seal(b"\6", bytes(999)))
    server.delete(listed)
    server.rpush(listed, "not a string")

    assert client.fetch(ENTRIES) == {b"\x08": ENTRIES[b"\x08"]}
    assert client.counts("get") == {"damaged": 6, "miss": 1, "hit": 1}
    assert client.exists(ENTRIES).result() == {b"\x08"}
    assert client.store(ENTRIES)
    assert server.mget(names) == [seal(*entry) for entry in ENTRIES.items()]
    assert client.exists(ENTRIES).result() == set(ENTRIES)
    assert caplog.text.count("damaged entries") == 1

    server.set(whole, "unread")
    assert client.store(ENTRIES, overwrite=True) and client.fetch(ENTRIES) == ENTRIES


def test_use_and_retention_lengthen_a_life_and_nothing_shortens_it(valkey, client_of):
    client = client_of(valkey.url, ttl=1000)
    read, rewritten, extended, retained, unused = entries = dict.fromkeys((b"a", b"b", b"c", b"d", b"e"), b"kv")
    assert client.store({retained: b"kv"}, retain_seconds=5000) and client.store(entries)
    for key in (read, rewritten, extended, unused):
        valkey.client.expire(name_of(key), 400)
    assert client.fetch({read: b"kv", retained: b"kv"})
    client.extend({extended: 2, b"absent": 2}, 2000)
    assert client.store({rewritten: b"kv"})
    assert [round(valkey.client.ttl(name_of(key)), -3) for key in entries] == [1000, 1000, 3000, 6000, 0]


def test_overwriting_an_entry_does_not_shorten_its_life(valkey, client_of):
    client = client_of(valkey.url, ttl=1000)
    retained, old, foreign = entries = dict.fromkeys((b"a", b"b", b"c"), b"kv")
    assert client.store({retained: b"suspect"}, retain_seconds=5000)
    valkey.client.set(name_of(old), "suspect", ex=400)
    valkey.client.rpush(name_of(foreign), "it has no lifetime")
    assert client.store(entries, overwrite=True) and client.fetch(entries) == entries
    assert [round(valkey.client.ttl(name_of(key)), -3) for key in entries] == [6000, 1000, 1000]


def test_a_retained_entry_outlives_a_flood(client_of):
    with valkey_server("--maxmemory", "8mb", "--maxmemory-policy", "volatile-ttl") as valkey:
        client, payload = client_of(valkey.url), bytes(16 << 10)
        assert client.store({b"retained": payload}, retain_seconds=600) and client.store({b"ordinary": payload})
        assert client.store({b"%d" % index: payload for index in range(3000)})
        assert client.exists([b"retained", b"ordinary"]).result() == {b"retained"}


def test_a_store_that_is_down_at_the_start_or_later_is_used_once_it_is_back(valkey, client_of, caplog):
    caplog.set_level(logging.INFO)
    valkey.kill()
    client = client_of(valkey.url)
    for _ in range(2):
        assert client.fetch(ENTRIES) == {}
        assert not (client.is_reachable or client.accepts(1) or client.store(ENTRIES))
        assert client.exists(ENTRIES).done()
        valkey.start()
        eventually(lambda: client.is_reachable, "the client has noticed")
        assert client.store(ENTRIES) and client.fetch(ENTRIES) == ENTRIES
        valkey.kill()
    down, back = caplog.messages
    assert "is not used until it answers" in down and "Connection refused" in down and "answers again" in back


@pytest.mark.wide
def test_a_frozen_store_is_given_up_and_used_again(valkey, client_of):
    client = client_of(valkey.url, timeout=1)
    eventually(lambda: client.store(ENTRIES), "the entries are stored")
    valkey.freeze()
    assert client.fetch(ENTRIES) == {}
    eventually(lambda: not client.is_reachable, "the client has given up")
    assert client.exists(ENTRIES).done()
    valkey.thaw()
    eventually(lambda: client.fetch(ENTRIES) == ENTRIES, "the entries are read")
    valkey.freeze()
    endings = []
    is_queued = client.write(b"late", bytes(32 << 20), on_end=endings.append)
    client.close()
    eventually(lambda: endings == [False] * is_queued, "the write has ended")


@pytest.mark.parametrize(
    ("setting", "limit", "cause"), [("maxmemory", "1", "maxmemory"), ("proto-max-bulk-len", "1mb", "Error")]
)
def test_a_store_that_refuses_writes_is_still_read(valkey, client_of, caplog, setting, limit, cause):
    client, large = client_of(valkey.url), {b"large": bytes(2 << 20)}
    assert client.store(ENTRIES)
    [usual] = valkey.client.config_get(setting).values()
    valkey.client.config_set(setting, limit)
    for _ in range(2):
        eventually(lambda: client.accepts(1), "the pause is over")
        assert not client.store(large)
        assert client.fetch(ENTRIES | large) == ENTRIES
    [warning] = caplog.messages
    assert "takes no writes" in warning and cause in warning
    assert "takes no writes" in findings(valkey.url)[0].text
    valkey.client.config_set(setting, usual)
    eventually(lambda: client.store(large), "it takes writes again")


def test_a_user_with_the_documented_rights_uses_its_database_and_a_wrong_password_is_not_shown(client_of, caplog):
    with valkey_server(password="admin") as valkey:
        rights = ["~transom-*", "+strlen", "+getrange", "+set", "+pexpire", "+select"]
        valkey.client.execute_command("ACL", "SETUSER", "me", "on", ">a/b#sesame", *rights)
        url = f"valkey://me:a/b#sesame@127.0.0.1:{valkey.port}/3"
        client = client_of(url)
        assert client.store(ENTRIES) and client.fetch(ENTRIES) == ENTRIES
        assert list(valkey.client.info("keyspace")) == ["db3"]
        assert [finding.level for finding in findings(url)] == ["ok"]

        wrong = url.replace("a/b#", "")
        assert client_of(wrong).fetch(ENTRIES) == {}
        [problem] = findings(wrong)
        for text in (problem.text, caplog.text):
            assert "invalid username-password" in text and "sesame" not in text


@pytest.mark.wide
def test_tls_checks_the_servers_certificate(tmp_path, client_of, caplog):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    with valkey_server("--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"):
        url = f"rediss://127.0.0.1:{port}"
        assert client_of(f"{url}?ssl_ca_certs={tmp_path}/ca.pem").store(ENTRIES)
        assert client_of(f"{url}?ssl_cert_reqs=none").fetch(ENTRIES) == ENTRIES
        assert client_of(url).fetch(ENTRIES) == {}
        assert "CERTIFICATE_VERIFY_FAILED" in caplog.text


def test_doctor_reads_an_entry_and_judges_the_eviction_policy(valkey):
    speed, warning = findings(valkey.url)
    assert speed.level == "ok" and "GB/s" in speed.text and "has no maxmemory" in warning.text
    valkey.client.config_set("maxmemory", "1gb")
    assert "evicts nothing" in findings(valkey.url)[1].text
    valkey.client.config_set("maxmemory-policy", "allkeys-lru")
    assert "evicts by allkeys-lru" in findings(valkey.url)[1].text
    valkey.client.config_set("maxmemory-policy", "volatile-ttl")
    assert len(findings(valkey.url)) == 1
    valkey.kill()
    [problem] = findings(valkey.url)
    assert problem.level == "problem" and "Connection refused" in problem.text
