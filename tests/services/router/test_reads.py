"""The router's choice of a holder, and between reading and computing."""

import pytest

from transom.kvcache import Keys
from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.precision import KvPath
from transom.proto.tokens import token_buffer
from transom.proto.workers import DrafterInfo, ReadRates, WorkerInfo, WorkerStatus
from transom.services.engine.read_stats import TIMING_LIFE_SECONDS, LinkMeter
from transom.services.engine.reads.costs import read_cost
from transom.services.router.fleet.failover import Failover
from transom.services.router.fleet.members import Fleet
from transom.services.router.fleet.routing import Routing
from transom.transceiver.cache_specs import KvSpec, StateSpec

CONFIG = {"vocab_size": "9000"}
PROMPT = token_buffer(range(2001))
FULL = KvSpec(1, 1)
STATE = StateSpec(1, 1, 1, 1, 1)
CAPABILITIES = ("prefill", "generate", "paged-transfer", "narrow-transfer", "peer-reads")
QUICK_LINK = ReadRates(latency_seconds=0.001, byte_seconds=1e-9, block_bytes={"full": 1000})
SLOW_LINK = QUICK_LINK.model_copy(update={"byte_seconds": 1e-5})


def routing_of(names, policy="round-robin", max_local=0, peer_reads="auto", specs=(FULL,), status=None, **changes):
    """Workers are named as c0 or g1, and `changes` has the fields in which some differ from the others."""
    fleet = Fleet(CONFIG)
    for role in ("context", "generation"):
        fleet.set_members(role, {name: name for name in names.split() if name[0] == role[0]})
    for member in fleet.members:
        info = WorkerInfo(
            role=member.role,
            address=member.url.encode(),
            max_model_len=9000,
            transfer_all_blocks=False,
            model=CONFIG,
            transport={},
            tokens_per_block=4,
            capabilities=CAPABILITIES,
            status=WorkerStatus(**{"token_seconds": 0.001, "read_rates": QUICK_LINK} | (status or {})),
        )
        fleet.on_info(member, info.model_copy(update=changes.get(member.url, {})), 0)
    return Routing(fleet, specs, policy, max_local, peer_reads)


def member(routing, name):
    return next(each for each in routing.fleet.members if each.url == name)


def cache(routing, name, tokens, path=None):
    info = member(routing, name).info
    keys = Keys(PROMPT, 4, info.scope(path or info.local_path)).block_keys(0, tokens // 4)
    member(routing, name).on_events("", 0, True, [("stored", "full", key) for key in keys])


def request(tokens=PROMPT, **fields):
    return GenerateRequest(prompt=tokens.tobytes(), max_tokens=99, sampling=Sampling(seed=0), **fields)


def place(routing, *tokens, **fields):
    return routing.place(request(*tokens, **fields), None, None)


def named(placement):
    holder = placement.request.peer_read.holder
    return holder and (holder.worker.address.decode(), holder.tokens)


def test_the_worker_that_has_most_is_named_and_the_forecast_is_the_rest():
    routing = routing_of("c0 c1 g0 g1")
    for name, tokens in (("c0", 400), ("c1", 800), ("g1", 1600)):
        cache(routing, name, tokens)
    placement = place(routing)
    assert (named(placement), placement.prefiller.url, placement.prefill_tokens) == (("g1", 1600), "c0", 401)
    # Now g1 has the request, and will name itself.
    placement = place(routing)
    assert (named(placement), placement.prefiller.url, placement.prefill_tokens) == (None, "c1", 401)
    assert named(place(routing, salt=b"other")) is None
    assert place(routing, score_prompt=True).request.peer_read is None


def test_a_context_worker_is_left_a_token_to_run():
    routing = routing_of("c0 c1 g0")
    cache(routing, "c1", 2000)
    assert named(place(routing)) == ("c1", 1999)


@pytest.mark.parametrize(
    ("status", "peer_reads", "is_read"),
    [
        ({"read_rates": SLOW_LINK}, "auto", False),
        ({"read_rates": SLOW_LINK}, "always", True),
        ({"read_rates": SLOW_LINK, "token_seconds": 0.01}, "auto", True),
        ({"read_rates": SLOW_LINK, "token_seconds": 0.0}, "auto", True),
    ],
    ids=["slow link", "forced", "slower prefill", "unmeasured"],
)
def test_the_measured_rates_decide(status, peer_reads, is_read):
    routing = routing_of("c0 c1 g0", peer_reads=peer_reads, status=status)
    cache(routing, "c1", 1600)
    placement = place(routing)
    assert (named(placement), placement.prefill_tokens) == ((("c1", 1600), 401) if is_read else (None, 2001))


def test_events_are_followed_and_reads_allowed_only_where_they_can_be_of_use():
    def facts(routing):
        return routing.needs_events(member(routing, "g0")), place(routing).request.peer_read is not None

    assert facts(routing_of("c0 c1 g0")) == (True, True)
    assert facts(routing_of("c0 g0")) == (False, True)
    assert facts(routing_of("c0 c1 g0", peer_reads="never")) == (False, False)
    assert facts(routing_of("c0 c1 g0", g0={"capabilities": ()})) == (False, False)


@pytest.mark.parametrize(
    "changes",
    [
        {"c1": {"capabilities": ()}},
        {"c0": {"capabilities": ()}},
        {"c1": {"transport": {"kv_cache_dtype": "fp8"}}},
        {"c0": {"drafter": DrafterInfo(identity="model", looks_ahead=False)}},
    ],
    ids=["old holder", "old reader", "other pool", "holder lacks the drafter"],
)
def test_a_holder_whose_kv_the_reader_cannot_keep_is_passed_over(changes):
    routing = routing_of("c0 c1 g0", **changes)
    cache(routing, "c1", 1600)
    assert named(place(routing)) is None


def test_narrowed_kv_has_no_holder():
    routing = routing_of("c0 g0 g1", g1={"transfer_dtype": "fp8"})
    cache(routing, "g1", 1600, KvPath("auto", "fp8", "auto"))
    assert named(place(routing)) is None


@pytest.mark.parametrize(("peer_reads", "chosen"), [("auto", "c0"), ("never", "c1")])
def test_a_read_lets_an_idle_worker_relieve_the_one_that_has_the_prefix(peer_reads, chosen):
    routing = routing_of("c0 c1 g0", "cache", peer_reads=peer_reads)
    cache(routing, "c1", 1600)
    assert [place(routing).prefiller.url for _ in range(2)] == ["c1", "c1"]
    member(routing, "c1").counts.queued_tokens.add(1000)
    assert place(routing).prefiller.url == chosen


@pytest.mark.parametrize(
    ("held", "max_local", "is_local"), [(1996, "auto", True), (1600, "auto", False), (1996, 9, False)]
)
def test_a_generation_worker_reads_if_the_rest_is_within_an_automatic_threshold(held, max_local, is_local):
    routing = routing_of("c0 g0 g1", max_local=max_local, status={"decode_seconds": 0.01, "requests": 1})
    cache(routing, "g1", held)
    placement = place(routing)
    assert named(placement) == ("g1", held)
    assert (placement.request.peer_read.is_rest_local, placement.prefiller.url) == (
        is_local,
        "g0" if is_local else "c0",
    )


@pytest.mark.parametrize(
    ("specs", "kept_tokens", "held"),
    [((FULL,), 150, 149), ((FULL,), 143, 142), ((STATE, FULL), 150, 148), ((STATE, FULL), 147, 144), ((FULL,), 120, 0)],
)
def test_a_reply_is_known_before_its_events_and_forgotten_after_them(specs, kept_tokens, held):
    routing = routing_of("c0 g0 g1", specs=specs)
    failover = Failover(routing, request(PROMPT[:100]))
    holder = failover.next_attempt().generation
    for token in PROMPT[100:150]:
        failover.on_token(token)
    failover.end()

    def holder_for(**fields):
        next_turn = request(PROMPT[:kept_tokens] + token_buffer([7] * 20), **fields)
        return named(routing.place(next_turn, member(routing, "g1"), None))

    assert holder_for() == (("g0", held) if held else None)
    assert holder_for(salt=b"other") is None
    for _ in range(3):
        routing.fleet.on_info(holder, holder.info, 0)
    assert holder_for() is None


def test_a_read_costs_only_the_live_blocks_that_are_missing():
    rates = ReadRates(latency_seconds=0.5, byte_seconds=1.0, block_bytes={"full": 1, "10": 100, "state": 10_000})
    specs = [STATE, KvSpec(1, 1, 10), FULL]
    assert read_cost(rates, 2.0, specs, 4, cached_tokens=21, held_tokens=42) == (21, 10_306.5, 42.0)
    assert read_cost(rates, 2.0, specs, 4, cached_tokens=39, held_tokens=42) is None


def test_the_links_speed_is_found_through_noise_and_forgotten_in_time():
    meter = LinkMeter()
    for index in range(16):
        size_bytes = (1 + index % 4) * 10_000_000
        noise = 0.0 if index in (4, 11) else 0.3 * (1 + index % 3)
        meter.add(size_bytes, 0.02 + size_bytes * 1e-8 + noise, now=0.0)
    assert (meter.latency_seconds, meter.byte_seconds) == pytest.approx((0.02, 1e-8))
    meter.forget_old(TIMING_LIFE_SECONDS + 1)
    assert (meter.latency_seconds, meter.byte_seconds) == (0, 0)


@pytest.mark.parametrize(
    ("timings", "latency"), [([30.0, 0.1], 0), ([0.06] * 15, 0), ([0.06] * 16, 0.06), ([3.0, 2.0], 2.0)]
)
def test_a_link_is_judged_only_after_many_reads_or_long_ones(timings, latency):
    meter = LinkMeter()
    for index, seconds in enumerate(timings):
        meter.add(1000 * 2 ** (index % 3), seconds, now=0.0)
    assert (meter.latency_seconds, meter.byte_seconds) == (latency, 0)
