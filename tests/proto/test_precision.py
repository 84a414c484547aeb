"""Which type KV has on the link, and which workers may pair when theirs differ."""

from itertools import product

import msgpack
import pytest

from transom.proto.codec import ProtocolError, decode, encode
from transom.proto.identity import model_scope
from transom.proto.precision import KV_DTYPES, KvPath
from transom.proto.transfer import RequestInfo
from transom.proto.workers import WorkerInfo, kv_path, pairing_fault, transport_settings

MODEL = {"dtype": "bfloat16"}


def worker(pool="auto", link="auto", can_convert=True, **link_settings):
    info = WorkerInfo(
        role="context",
        address=b"",
        max_model_len=9,
        transfer_all_blocks=False,
        model=MODEL,
        transport=transport_settings(link_settings, pool),
        transfer_dtype=link,
        capabilities=("paged-transfer", "narrow-transfer") if can_convert else (),
    )
    return decode(encode(info), WorkerInfo)


@pytest.mark.parametrize(
    ("context", "generation", "path"),
    [
        (worker(), worker(), "auto auto auto"),
        (worker(link="fp8"), worker(), "auto fp8 auto"),
        (worker(), worker(link="int8"), "auto int8 auto"),
        (worker(link="fp8"), worker(link="int8"), "auto int8 auto"),
        (worker(link="fp8"), worker("int8", "fp8"), "auto int8 int8"),
        (worker("fp8", "int8"), worker(link="int8"), "fp8 fp8 auto"),
        (worker("fp8"), worker("int8"), "fp8 fp8 int8"),
        (worker(link="fp4"), worker(), "auto auto auto"),
        (worker(link="fp8"), worker(can_convert=False), "auto auto auto"),
        (worker(can_convert=False), worker(link="fp8"), "auto auto auto"),
        # As a router of the first release passes it on.
        (worker("fp8", can_convert=False), worker("fp8"), "fp8 fp8 fp8"),
    ],
)
def test_pools_decide_the_links_type_before_flags_do(context, generation, path):
    assert pairing_fault(generation, context) is None
    assert " ".join(kv_path(generation, context).dtypes) == path


@pytest.mark.parametrize(
    ("context", "generation", "fault"),
    [
        (worker("fp8"), worker(can_convert=False), "kv_cache_dtype is fp8, not auto, and one of the two workers"),
        (worker(can_convert=False), worker("int8"), "kv_cache_dtype is auto, not int8"),
        (worker("fp4"), worker(), "kv_cache_dtype is fp4, not auto"),
        (worker("fp8", cluster_token="set"), worker(cluster_token="unset"), "cluster_token is set, not unset"),
    ],
)
def test_a_pair_that_cannot_convert_is_refused(context, generation, fault):
    assert fault in pairing_fault(generation, context)


def test_each_path_has_keys_of_its_own_and_the_exact_one_keeps_the_models():
    scopes = {KvPath(*dtypes).scope(MODEL) for dtypes in product(KV_DTYPES, repeat=3)}
    assert len(scopes) == 27
    assert KvPath.local("auto").scope(MODEL) == model_scope(MODEL)


def test_exact_workers_send_no_field_about_types_and_an_unknown_type_is_refused():
    request = RequestInfo(tokens=b"", scope=b"", tokens_per_block=4, page_bytes=8, windows={})
    assert b"_dtype" not in encode(worker()) + encode(request)
    envelope = msgpack.unpackb(encode(request))
    envelope["body"]["link_dtype"] = "fp4"
    with pytest.raises(ProtocolError, match="link_dtype"):
        decode(msgpack.packb(envelope), RequestInfo)
