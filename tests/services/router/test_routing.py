"""The choice of workers, and the bounds on retries."""

import pytest

from transom.kvcache import Keys
from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.identity import model_scope
from transom.proto.tokens import token_buffer
from transom.proto.workers import DrafterInfo, WorkerInfo, WorkerStatus
from transom.services.kvcache.keys import LookaheadKeys
from transom.services.router.fleet.failover import Failover, Loss
from transom.services.router.fleet.members import Fleet
from transom.services.router.fleet.routing import Routing
from transom.transceiver.cache_specs import KvSpec

CONFIG = {"vocab_size": "300"}
PROMPT = token_buffer(range(2001))
KEYS = Keys(PROMPT, 4, model_scope(CONFIG)).block_keys(0, 500)


def info(role, max_model_len=9000, segment="1M", status=None, **model):
    return WorkerInfo(
        role=role,
        address=b"",
        max_model_len=max_model_len,
        transfer_all_blocks=False,
        model=CONFIG | model,
        transport={"UCX_TCP_TX_SEG_SIZE": segment},
        tokens_per_block=4,
        status=WorkerStatus(**status or {}),
    )


def routing_of(contexts, generations, policy="cache", max_local_prefill=0):
    fleet = Fleet(CONFIG)
    for role, infos in (("context", contexts), ("generation", generations)):
        fleet.set_members(role, {f"{role[0]}{i}": f"{role[0]}{i}" for i in range(len(infos))})
    for member, each in zip(fleet.members, contexts + generations, strict=True):
        fleet.on_info(member, each, 0)
    return Routing(fleet, [KvSpec(1, 1, 10), KvSpec(1, 1)], policy, max_local_prefill)


def request(tokens=PROMPT, max_tokens=1):
    return GenerateRequest(prompt=tokens.tobytes(), max_tokens=max_tokens, sampling=Sampling(seed=0))


def picks(routing, count):
    return [routing.place(request(), None, None).generation.url for _ in range(count)]


@pytest.mark.parametrize("policy", ["cache", "least-load", "round-robin"])
def test_requests_take_turns_and_avoid_small_workers_and_load(policy):
    routing = routing_of([], [info("generation"), info("generation"), info("generation", max_model_len=10)], policy)
    assert picks(routing, 4) == ["g0", "g1", "g0", "g1"]
    routing.fleet.on_info(routing.fleet.generations[0], info("generation", status={"requests": 1}), 0)
    assert picks(routing, 2) == (["g0", "g1"] if policy == "round-robin" else ["g1", "g1"])
    assert routing.place(request(max_tokens=9000), None, None) is None


def test_a_reply_without_a_limit_goes_to_any_worker_with_room_for_its_next_token():
    routing = routing_of([], [info("generation"), info("generation", max_model_len=2002)])
    open_ended = request(max_tokens=6000).model_copy(update={"is_open_ended": True})
    assert [routing.place(open_ended, None, None).generation.url for _ in range(4)] == ["g0", "g1", "g0", "g1"]
    begun = open_ended.model_copy(update={"generated": bytes(4)})
    assert [routing.place(begun, None, None).generation.url for _ in range(2)] == ["g0", "g0"]


def test_a_hit_counts_only_where_every_window_is_present_and_yields_to_load():
    routing = routing_of([], [info("generation")] * 2)
    without_window, shorter = routing.fleet.generations
    without_window.on_events("", 0, True, [("stored", "full", key) for key in KEYS] + [("stored", "10", KEYS[-1])])
    shorter.on_events(
        "", 0, True, [("stored", "full", key) for key in KEYS[:300]] + [("stored", "10", key) for key in KEYS[297:300]]
    )
    assert picks(routing, 2) == ["g1", "g1"]
    assert routing.place(request(), None, None).prefill_tokens == 2001 - 1200
    shorter.counts.requests.add(3)
    assert picks(routing, 1) == ["g0"]
    shorter.counts.requests.add(-3)
    shorter.on_events("", 1, False, [("removed", "10", KEYS[298])])
    assert picks(routing, 2) == ["g1", "g0"]


@pytest.mark.parametrize(("context_has_it", "is_filled"), [(True, True), (False, False), (True, False)])
def test_a_worker_with_a_head_is_searched_under_its_own_keys(context_has_it, is_filled):
    head = {"drafter": DrafterInfo(identity="head", looks_ahead=True)}
    context, with_head = info("context"), info("generation").model_copy(update=head)
    routing = routing_of([context.model_copy(update=head) if context_has_it else context], [with_head] * 2)
    assert [member.problem for member in routing.fleet.members] == [None] * 3

    scope = with_head.scope(with_head.local_path._replace(lacks_draft=not is_filled))
    own_keys = LookaheadKeys(PROMPT, 4, scope).block_keys(0, 300)
    for member, keys in zip(routing.fleet.generations, (KEYS, own_keys), strict=True):
        events = [("stored", label, key) for label in ("10", "full", "draft-full") for key in keys]
        member.on_events("", 0, True, events)
    # Zeroed blocks are of no use to a request whose context worker would fill them.
    assert picks(routing, 2) == (["g1", "g1"] if context_has_it == is_filled else ["g0", "g1"])


@pytest.mark.parametrize(
    ("generation", "context", "most_local"),
    [
        ({}, {"token_seconds": 0.0}, 0),
        ({"requests": 1, "decode_seconds": 1 / 64}, {"queued_tokens": 5000}, 16),
        ({"decode_seconds": 1 / 64}, {"transfer_seconds": 1 / 64}, 128),
        ({"decode_seconds": 1 / 64}, {"queued_tokens": 5000}, 5064),
    ],
    ids=["unmeasured", "streams are running", "both idle", "context has a queue"],
)
def test_auto_prefills_locally_when_that_is_quicker_and_stalls_nobody(generation, context, most_local):
    contexts = [info("context", status={"token_seconds": 1 / 1024} | context)]
    placement = routing_of(contexts, [info("generation", status=generation)], "cache", "auto").place(
        request(), None, None
    )
    assert placement.request.max_local_prefill == most_local
    assert placement.prefiller.role == ("generation" if most_local > 2001 else "context")


def test_a_worker_that_does_not_match_is_refused_with_both_values():
    contexts = [info("context", segment="8K"), info("generation"), info("context"), info("context", qk_norm="True")]
    routing = routing_of(contexts, [info("generation"), info("generation", vocab_size="9")])
    assert [member.problem for member in routing.fleet.members] == [
        "refused: its UCX_TCP_TX_SEG_SIZE is 8K, not 1M",
        "refused: its role is generation, not context",
        None,
        "refused: its qk_norm is True, not unset",
        None,
        "refused: its vocab_size is 9, not 300",
    ]
    assert routing.place(request(), None, None).prefiller.url == "c2"


def test_one_model_serves_while_a_usable_worker_has_it_and_then_the_commonest():
    contexts = [info("context", weights="a"), info("context", weights="c")]
    routing = routing_of(contexts, [info("generation", weights=each) for each in "abcca"])
    fleet = routing.fleet
    first, *_, last = fleet.generations

    def ready_urls():
        return [member.url for member in fleet.members if member.problem is None]

    assert ready_urls() == ["c0", "g0", "g4"]
    assert set(picks(routing, 5)) == {"g0", "g4"}
    assert fleet.generations[1].problem == "refused: its weights is b, not a, which g0 serves"
    fleet.on_failure(first, "gone")
    assert ready_urls() == ["c0", "g4"]
    assert fleet.generations[1].problem == "refused: its weights is b, not a, which g4 serves"
    fleet.on_info(last, info("generation", weights="a", status={"is_draining": True}), 0)
    assert ready_urls() == ["c1", "g2", "g3"]
    fleet.on_info(first, info("generation", weights="a"), 0)
    assert ready_urls() == ["c1", "g2", "g3"]
    fleet.set_members("generation", {"g1": "g1"})
    assert ready_urls() == ["g1"]


def test_a_dtype_counts_as_other_weights_and_a_worker_of_another_config_never_sets_the_model():
    generations = [info("generation", vocab_size="9"), info("generation", dtype="x"), info("generation", dtype="y")]
    assert [member.problem for member in routing_of([], generations).fleet.members] == [
        "refused: its vocab_size is 9, not 300",
        None,
        "refused: its dtype is y, not x, which g1 serves",
    ]


def test_a_stream_never_moves_to_other_weights():
    routing = routing_of([], [info("generation", weights="a"), info("generation", weights="b")])
    failover = Failover(routing, request(max_tokens=9))
    lost, other = routing.fleet.generations
    assert failover.next_attempt().generation is lost
    failover.on_token(1)
    routing.fleet.on_failure(lost, "gone")
    failover.on_loss(Loss.WHILE_RUNNING, lost)
    routing.fleet.on_info(other, other.info, 0)
    assert other.problem is None and failover.may_retry
    assert not failover.has_a_worker() and failover.next_attempt() is None


@pytest.mark.parametrize(("loss", "attempts"), [(Loss.WHILE_RUNNING, 2), (Loss.UNANSWERED, 4), (Loss.NOT_SENT, 16)])
def test_retries_are_bounded(loss, attempts):
    routing = routing_of([], [info("generation")])
    failover = Failover(routing, request())
    for _ in range(attempts):
        assert failover.may_retry
        worker = failover.next_attempt().generation
        failover.on_loss(loss, worker)
        failover.end()
        routing.fleet.on_info(worker, worker.info, 0)
    assert not failover.may_retry
