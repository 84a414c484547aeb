"""The router's side of a move, in every order of events. The test plays the workers."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import aiohttp
import pytest

from transom.proto.capabilities import Capability
from transom.proto.generate import Failure, GenerateRequest, Sampling, Token
from transom.proto.migration import MovedIn, MovedOut, MoveOffer, StreamPath
from transom.proto.precision import KvPath
from transom.proto.tokens import token_buffer
from transom.proto.workers import WorkerInfo, WorkerStatus
from transom.services.router.fleet import client, connections
from transom.services.router.fleet.failover import Failover, Loss
from transom.services.router.fleet.members import Fleet
from transom.services.router.fleet.migration import moves as moves_module
from transom.services.router.fleet.migration.moves import MOST_FAILED_MOVES, MOST_LOST_TARGETS, Moves, Next
from transom.services.router.fleet.routing import Routing
from transom.services.router.metrics import RouterMetrics
from transom.transceiver.cache_specs import KvSpec

MODEL = {"vocab_size": "300"}
OLD = (Capability.GENERATE, Capability.CHANNEL, Capability.PAGED_TRANSFER)
PROMPT_LENGTH = 10
REQUEST = GenerateRequest(
    prompt=token_buffer(range(PROMPT_LENGTH)).tobytes(), max_tokens=50, sampling=Sampling(seed=0), can_move=True
)


def offer(cause="drain", size_bytes=100):
    return MoveOffer(ticket=7, cause=cause, path=StreamPath.of(KvPath.local("auto")), size_bytes=size_bytes)


def answer(routing, member, active_bytes=0, is_draining=False, **fields):
    status = WorkerStatus(run="run", pool_bytes=1000, active_bytes=active_bytes, is_draining=is_draining)
    usual = {"max_model_len": 100, "transport": {}, "capabilities": (*OLD, Capability.MIGRATION)}
    address = member.address.encode()
    info = WorkerInfo(
        role="generation", address=address, transfer_all_blocks=False, model=MODEL, status=status, **usual | fields
    )
    routing.fleet.on_info(member, info, 0)


def routing_of(count):
    fleet = Fleet(MODEL)
    fleet.set_members("generation", {f"g{index}": f"g{index}" for index in range(count)})
    routing = Routing(fleet, [KvSpec(1, 1)], "least-load", 0)
    for member in fleet.generations:
        answer(routing, member)
    return routing, *fleet.generations


def offered(routing, source, message, request=REQUEST):
    """The failover and the moves of a stream that has one token from `source`, and then an offer."""
    failover = Failover(routing, request, preferred=source)
    assert failover.next_attempt().generation is source
    failover.on_token(1)
    moves = Moves(routing, failover)
    moves.on_offer(message, 0)
    return failover, moves


@pytest.mark.parametrize(
    ("unsuitable", "request_fields"),
    [
        ({"capabilities": OLD}, {}),
        ({"is_draining": True}, {}),
        ({"max_model_len": 59}, {}),
        ({"max_model_len": 99}, {"is_open_ended": True}),
        ({"transport": {"kv_cache_dtype": "int8"}}, {}),
    ],
)
def test_an_offer_waits_for_a_suitable_target_even_after_the_source_has_closed_its_port(unsuitable, request_fields):
    routing, source, target = routing_of(2)
    answer(routing, target, **unsuitable)
    _, moves = offered(routing, source, offer(), REQUEST.model_copy(update=request_fields))
    source_info = source.info
    assert moves.begin(0) is None
    routing.fleet.on_failure(source, "cannot connect")
    answer(routing, target)
    placement = moves.begin(moves.next_try_at)
    assert placement.generation is target and placement.request.source.worker == source_info
    assert placement.request.length_so_far == PROMPT_LENGTH + 1
    assert (source.requests, target.requests) == (1, 1)


def test_a_worker_that_cannot_move_streams_is_not_told_that_the_router_can():
    routing, old, new = routing_of(2)
    answer(routing, old, capabilities=OLD)
    assert [Failover(routing, REQUEST, each).next_attempt().request.can_move for each in (old, new)] == [False, True]


def test_a_full_pools_streams_go_only_where_room_is_ample_with_all_moves_that_no_poll_has_shown():
    routing, source, target = routing_of(2)
    answer(routing, source, active_bytes=990)
    answer(routing, target, active_bytes=200)
    first, second, third = (offered(routing, source, offer("full-pool", 250))[1] for _ in range(3))
    assert first.begin(0) and second.begin(0) and not third.begin(0)
    first.on_moved_out(MovedOut(end_length=PROMPT_LENGTH + 1))
    assert first.on_target_output(MovedIn(start_length=PROMPT_LENGTH + 1), 0) is Next.TAKE_OVER
    third.on_offer(offer("full-pool", 250), 1)
    assert not third.begin(1)
    second.end()
    answer(routing, target, active_bytes=450)
    assert third.next_try_at is None
    third.on_offer(offer("full-pool", 250), 2)
    assert third.begin(2)


def test_a_full_worker_that_begins_to_drain_takes_any_target():
    routing, source, target = routing_of(2)
    answer(routing, target, active_bytes=900)
    _, moves = offered(routing, source, offer("full-pool"))
    assert moves.begin(5) is None
    moves.on_offer(offer("drain"), 5)
    assert moves.begin(5)


@pytest.mark.parametrize(("event", "tries"), [("ended", MOST_FAILED_MOVES), ("lost", MOST_LOST_TARGETS)])
def test_a_failed_move_is_tried_elsewhere_after_a_growing_pause_and_only_so_often(event, tries):
    routing, source, *others = routing_of(3)
    failover, moves = offered(routing, source, offer())
    targets, pauses = [], []
    now = 0
    while moves.next_try_at is not None:
        pauses.append(moves.next_try_at - now)
        assert moves.begin(moves.next_try_at - 0.01) is None
        now = moves.next_try_at
        targets.append(moves.begin(now).generation)
        assert getattr(moves, f"on_target_{event}")(now) is Next.STAY
    assert len(targets) == tries and set(targets[:2]) == set(others) and pauses == sorted(set(pauses))
    assert [member.requests for member in routing.fleet.generations] == [1, 0, 0] and failover.suspect is None


def test_a_draining_worker_prefers_a_target_with_room_to_one_with_fewer_streams():
    routing, source, full, busy = routing_of(3)
    answer(routing, full, active_bytes=900)
    busy.counts.requests.add(5)
    assert offered(routing, source, offer())[1].begin(0).generation is busy


def test_a_trial_moves_only_once_it_is_cleared():
    routing, lost, *others = routing_of(3)
    failover, moves = offered(routing, lost, offer())
    moves.end()
    routing.fleet.on_failure(lost, "gone")
    failover.on_loss(Loss.WHILE_RUNNING, lost)
    failover.end()
    for member in others:
        answer(routing, member)
    trial_tokens = failover.next_attempt().request.trial_tokens
    moves.on_offer(offer(), 0)
    for _ in range(trial_tokens):
        assert moves.begin(moves.next_try_at) is None
        failover.on_token(2)
    assert moves.begin(moves.next_try_at).request.trial_tokens == 0


class Scene:
    """One stream of a real `FleetClient`. Its attempts gather in `attempts`, and those that are open in `open`."""

    def __init__(self, monkeypatch):
        self.routing, *self.workers = routing_of(3)
        self.attempts, self.open, self.tokens = [], set(), []
        self.has_room = True
        self.metrics = RouterMetrics()
        monkeypatch.setattr(connections.Connections, "_channel_to", lambda *_: SimpleNamespace(run=self._carry))
        monkeypatch.setattr(moves_module, "FIRST_RETRY_SECONDS", 0)
        self.on_accepted = Mock()
        fleet_client = client.FleetClient(self.routing, Mock(), Mock(), 1)
        trace = SimpleNamespace(request_id="", metrics=self.metrics)
        self.task = asyncio.create_task(fleet_client.generate(REQUEST, None, trace, self))

    async def _carry(self, attempt):
        self.attempts.append(attempt)
        self.open.add(attempt)
        attempt.on_accepted()
        try:
            await attempt.is_over.wait()
        finally:
            self.open.remove(attempt)

    def on_token(self, token):
        self.tokens.append(token.id)
        return self.has_room

    async def until_caught_up(self):
        self.has_room = True

    async def play(self, script):
        """Each word is the number of an attempt, and what comes of it."""
        for word in ["", *script.split()]:
            if word:
                self._act(self.attempts[int(word[0])], *word[1:].partition("=")[::2])
            for _ in range(8):
                await asyncio.sleep(0)

    def _act(self, attempt, event, number):
        match event:
            case "token":
                attempt.on_plain_token(int(number), 0.0)
            case "last":
                attempt.on_output(Token(id=int(number), logprob=0.0, finish="length"))
            case "offer":
                attempt.on_output(offer())
            case "out":
                attempt.on_output(MovedOut(end_length=PROMPT_LENGTH + int(number)))
            case "in":
                attempt.on_output(MovedIn(start_length=PROMPT_LENGTH + int(number)))
            case "fails":
                attempt.on_output(Failure(reason="refused"))
            case "dies":
                attempt.on_fault(aiohttp.ServerDisconnectedError())
            case "slow":
                self.has_room = False
            case "polled":
                for worker in self.workers:
                    if worker.info is not None:
                        answer(self.routing, worker)

    def outcomes(self):
        [moves] = [each for each in self.metrics.registry.collect() if each.name == "transom_stream_moves"]
        counted = [each for each in moves.samples if each.name.endswith("_total")]
        return " ".join(each.labels["outcome"] for each in counted for _ in range(int(each.value)))

    def assert_nothing_is_left(self):
        assert not self.open
        assert all(worker.requests == worker.counts.moving_bytes.total == 0 for worker in self.workers)


# After a first token and an offer: the script, the moves' outcomes, and the tokens that each plain retry began with.
SCRIPTS = {
    "in order": ("0token=2 0out=2 1in=2 1token=3 1last=4", "moved", []),
    "the target overtakes": ("1in=2 1token=3 0token=2 0out=2 1last=4", "moved", []),
    "the target even finishes first": ("1in=2 1token=3 1last=4 0token=2 0out=2", "moved", []),
    "twice": ("1in=1 1token=2 1offer 0out=1 2in=3 2last=4 1token=3 1out=3", "moved moved", []),
    "it finishes first": ("0token=2 0token=3 0last=4", "cancelled", []),
    "a refusal": ("1fails 1in=1 0token=2 0out=2 2in=2 2token=3 2last=4", "moved failed", []),
    "a target that prefills": ("1token=9 0token=2 0out=2 2in=2 2token=3 2last=4", "moved failed", []),
    "the target dies early": ("1in=2 1token=9 1dies 0token=2 0out=2 2in=2 2token=3 2last=4", "moved failed", []),
    "the target dies late": ("0token=2 0out=2 1dies 2token=3 2last=4", "failed_over", [2]),
    "the target fails late": ("0token=2 0out=2 1fails 2token=3 2last=4", "failed_over", [2]),
    "the source miscounts": ("1in=2 1token=9 0out=2 2token=2 2token=3 2last=4", "failed_over", [1]),
    "the target miscounts": ("0out=1 1in=2 1token=9 2token=2 2token=3 2last=4", "failed_over", [1]),
    "a slow client": ("1in=3 1token=9 0slow 0token=2 2token=3 2last=4", "cancelled", [2]),
    "a slow client after it": ("1in=1 1token=2 1token=3 0slow 0out=1 2last=4", "moved", [3]),
}


@pytest.mark.parametrize(("script", "outcomes", "retries"), SCRIPTS.values(), ids=SCRIPTS)
async def test_the_client_gets_each_token_once(monkeypatch, script, outcomes, retries):
    scene = Scene(monkeypatch)
    await scene.play(f"0token=1 0offer {script}")
    assert scene.task.result() is None and scene.tokens == [1, 2, 3, 4]
    assert scene.outcomes() == outcomes
    requests = [attempt.request for attempt in scene.attempts[1:]]
    assert [each.generated_length for each in requests if each.source is None] == retries
    assert not any(each.trial_tokens for each in requests)
    assert scene.metrics.registry.get_sample_value("transom_stream_move_pause_seconds_count") == outcomes.count("moved")
    scene.assert_nothing_is_left()


@pytest.mark.parametrize("script", ["1in=2 1token=9 0dies", "0out=1 1in=1 1dies"])
async def test_the_death_of_the_worker_that_has_the_stream_makes_it_a_suspect_as_ever(monkeypatch, script):
    monkeypatch.setattr(client, "TRIAL_POLL_SECONDS", 0)
    scene = Scene(monkeypatch)
    await scene.play(f"0token=1 0offer {script} 0polled 2last=2")
    assert scene.task.result() is None and scene.tokens == [1, 2]
    assert scene.attempts[2].request.trial_tokens and scene.attempts[2].request.source is None
    scene.assert_nothing_is_left()


@pytest.mark.parametrize("script", ["", "1in=1", "0out=1", "0out=1 1in=1", "0out=1 1in=1 1offer"])
async def test_a_client_that_hangs_up_ends_all_attempts(monkeypatch, script):
    scene = Scene(monkeypatch)
    await scene.play(f"0token=1 0offer {script}")
    assert scene.open
    scene.task.cancel()
    await scene.play("")
    scene.assert_nothing_is_left()


@pytest.mark.parametrize("removed", [0, 1])
async def test_either_worker_may_be_removed_from_the_fleet_during_a_move(monkeypatch, removed):
    scene = Scene(monkeypatch)
    await scene.play("0token=1 0offer")
    worker = scene.attempts[removed].worker
    scene.routing.fleet.on_failure(worker, "removed")
    scene.routing.fleet.on_removed(worker)
    await scene.play("0out=1 2in=1 2last=2" if removed else "2last=2")
    assert scene.task.result() is None and scene.tokens == [1, 2]
    assert not scene.attempts[2].request.trial_tokens
    scene.assert_nothing_is_left()
