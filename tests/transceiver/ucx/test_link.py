"""The link on real UCX, over shared memory and over TCP."""

import multiprocessing
import os
import queue
import signal
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from support.waiting import PATIENCE_SECONDS, eventually
from transom.proto.codec import Message
from transom.proto.transfer import Cancel, Commit, Refuse
from transom.transceiver import link
from transom.transceiver.incoming import IncomingTransfer
from transom.transceiver.link import Part, Route
from transom.transceiver.outgoing import OutgoingTransfer, answer_unknown_transfer
from transom.transceiver.ucx.link import UcxLink
from transom.transceiver.ucx.staging import StagingBuffers

PAGE_BYTES = 256 << 10


class End:
    """A link whose page i is filled with `first_byte` + i."""

    def __init__(self, first_byte=0, page_bytes=PAGE_BYTES, secret=b"", **options):
        self.pool = np.arange(first_byte, first_byte + 4, dtype=np.uint8)[:, None].repeat(page_bytes, axis=1)
        self.link = UcxLink(self.pool, loopback_only=True, secret=secret, **options)
        self.address = self.link.address
        self._events = queue.SimpleQueue()
        self.thawed = threading.Event()
        self.thawed.set()
        self.link.start(self._deliver)

    def _deliver(self, events):
        for event in events if isinstance(events, list) else [events]:
            self._events.put(event)
        self.thawed.wait()

    def freeze_after(self, action):
        self.thawed.clear()
        self.perform(action, link.ExpectPages(Route(b"", 0), ()), link.StopExpecting(Route(b"", 0)))
        self.events_until(link.Drained)

    def perform(self, *actions):
        self.link.perform(list(actions))

    def next_event(self):
        event = self._events.get(timeout=PATIENCE_SECONDS)
        assert not isinstance(event, Exception)
        return event

    def take_events(self):
        return [self.next_event() for _ in range(self._events.qsize())]

    def events_until(self, kind):
        events = [self.next_event()]
        while not isinstance(events[-1], kind):
            events.append(self.next_event())
        return events

    def ended_pages(self, count):
        errors = {}
        while len(errors) < count:
            event = self.events_until(link.PagesEnded)[-1]
            errors |= dict.fromkeys(event.numbers, event.error)
        return errors


@pytest.fixture(params=["same host", "tcp"])
def transport(request, monkeypatch):
    monkeypatch.setenv("UCX_CMA_MEMORY_INVALIDATE", "y" if request.param == "same host" else "n")
    return request.param


@pytest.fixture
def make_end(transport):
    ends = []

    def make(*arguments, **options):
        ends.append(End(*arguments, **options))
        return ends[-1]

    yield make
    for end in ends:
        end.thawed.set()
        end.link.close()


def whole(pages):
    return {number: Part(page) for number, page in pages.items()}


def expect(receiver, sender, pages):
    """Returns the sender's route, once the receiver is sure to be expecting."""
    route = Route(sender.address, 7)
    receiver.perform(link.ExpectPages(route, tuple(map(Part, pages))), link.SendMessage(route, Cancel()))
    return sender.events_until(link.MessageReceived)[-1].route


@pytest.mark.parametrize("page_bytes", [64, PAGE_BYTES])
def test_pages_go_from_pool_to_pool(make_end, page_bytes):
    sender, receiver = make_end(10, page_bytes), make_end(0, page_bytes)
    sender.perform(link.SendPages(expect(receiver, sender, (3, 1)), whole({1: 0, 0: 2})))
    assert sender.ended_pages(2) == receiver.ended_pages(2) == {0: None, 1: None}
    assert [set(page) for page in receiver.pool] == [{0}, {10}, {2}, {12}]


@pytest.mark.parametrize("page_bytes", [PAGE_BYTES // 2, PAGE_BYTES * 2])
def test_a_page_of_the_wrong_length_is_an_error_and_touches_nothing(make_end, page_bytes):
    sender, receiver = make_end(10, page_bytes), make_end()
    sender.perform(link.SendPages(expect(receiver, sender, (0,)), whole({0: 0})))
    assert receiver.ended_pages(1) == {0: f"the page has {page_bytes} bytes, not {PAGE_BYTES}"}
    assert not receiver.pool[0].any()


def test_strided_parts_go_in_turn_through_one_staging_buffer(make_end):
    sender, receiver = (
        make_end(first, staging=StagingBuffers(np.zeros((1, PAGE_BYTES), np.uint8))) for first in (10, 0)
    )
    even, odd, route = (slice(0, None, 2),), (slice(1, None, 2),), Route(sender.address, 7)
    parts = (Part(0, even), Part(0, odd), Part(1, odd), Part(2, even, rank=1))
    receiver.perform(link.ExpectPages(route, parts), link.SendMessage(route, Cancel()))
    sender.perform(link.SendPages(sender.next_event().route, {number: Part(number, odd) for number in range(4)}))
    assert len(sender.ended_pages(4)) == 4
    assert receiver.ended_pages(3) == {0: None, 1: None, 2: None}
    assert (receiver.pool.reshape(4, -1, 2) == np.array([[10, 11], [1, 12], [2, 2], [3, 3]])[:, None]).all()


def test_late_and_unknown_pages_are_dropped_and_their_sends_end(make_end):
    sender, receiver = make_end(10), make_end()
    route = expect(receiver, sender, (0,))
    receiver.perform(link.StopExpecting(Route(sender.address, 7)))
    assert isinstance(receiver.next_event(), link.Drained)
    sender.perform(link.SendPages(route, whole({0: 0, 5: 1})))
    assert sender.ended_pages(2).keys() == {0, 5}
    sender.perform(link.SendMessage(route, Commit()))
    assert receiver.next_event().message == Commit()
    assert [set(page) for page in receiver.pool] == [{0}, {1}, {2}, {3}]


def test_a_large_message_arrives_and_an_unknown_one_is_reported(make_end):
    class Surprise(Message):
        pass

    one, other = make_end(), make_end()
    one.perform(link.SendMessage(Route(other.address, 1), Surprise()))
    assert "not of kind" in other.next_event().reason
    large = Refuse(reason="x" * 3_000_000)
    one.perform(link.SendMessage(Route(other.address, 2), large))
    assert other.next_event() == link.MessageReceived(Route(one.address, 2), large)


def test_after_one_sided_reconnections_a_stuck_receive_can_still_be_ended(make_end):
    sender, receiver = make_end(10), make_end()
    route, descriptors = Route(sender.address, 7), []
    for _ in range(8):
        for _ in range(2):
            receiver.perform(link.Disconnect(sender.address, "silent"))
            back = expect(receiver, sender, (0, 1))
        sender.perform(link.SendPages(back, whole({0: 0})))
        assert receiver.ended_pages(1) == sender.ended_pages(1) == {0: None}
        descriptors.append(psutil.Process().num_fds())
    assert descriptors[-1] <= descriptors[1] + 4
    sender.freeze_after(link.SendPages(back, whole({1: 1})))
    time.sleep(0.2)  # for the receive to be posted; if it is not, there is merely less to test
    receiver.perform(link.Disconnect(sender.address, "silent"), link.StopExpecting(route))
    assert receiver.events_until(link.Drained)[-1].route == route


def test_a_message_without_the_cluster_token_is_dropped(make_end, caplog):
    stranger, friend, end = make_end(), make_end(secret=b"token"), make_end(secret=b"token")
    stranger.perform(link.SendMessage(Route(end.address, 1), Cancel()))
    eventually(lambda: "not signed with this worker's --cluster-token" in caplog.text, "the message is dropped")
    friend.perform(link.SendMessage(Route(end.address, 2), Cancel()))
    assert end.next_event().route == Route(friend.address, 2)


def test_a_damaged_address_never_reaches_ucx(make_end):
    end = make_end()
    end.perform(link.SendPages(Route(end.address[:-9], 1), whole({0: 0})))
    assert end.next_event().reason == "the peer cannot be reached: the peer's UCX address is damaged"
    assert end.ended_pages(1)[0] is not None


def test_a_strided_pool_is_refused():
    with pytest.raises(ValueError, match="contiguous"):
        UcxLink(np.zeros((4, 64), np.uint8)[:, ::2], loopback_only=True)


def receive_in_child(pipe, sender):
    end = End()
    # One whole page first, so that UCX has finished connecting.
    end.perform(link.ExpectPages(Route(sender, 6), (Part(3),)), link.SendMessage(Route(sender, 6), Cancel()))
    end.ended_pages(1)
    transfer = IncomingTransfer(Route(sender, 7), (Part(0), Part(1)), timeout_seconds=2, now=time.monotonic())
    end.perform(*transfer.start(Cancel()))
    while not transfer.closed:
        time.sleep(0.05)
        for event in end.take_events():
            end.perform(*transfer.on_event(event, time.monotonic()))
        end.perform(*transfer.on_tick(time.monotonic()))
    pipe.send((transfer.succeeded, set(end.pool[0].tolist())))


@contextmanager
def paused_receiver(sender):
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    child = processes.Process(target=receive_in_child, args=(theirs, sender.address))
    with pytest.MonkeyPatch.context() as patch:
        # The child imports this module, whose name starts at the repository's root.
        patch.syspath_prepend(Path(__file__).parents[3])
        child.start()
    try:
        sender.perform(link.SendPages(sender.next_event().route, whole({0: 0})))
        route = sender.events_until(link.MessageReceived)[-1].route
        os.kill(child.pid, signal.SIGSTOP)
        eventually(lambda: psutil.Process(child.pid).status() == psutil.STATUS_STOPPED, "the receiver has stopped")
        yield child, ours, route
    finally:
        child.kill()
        child.join()


def test_a_paused_receiver_does_not_trust_pages_that_the_sender_has_reused(make_end):
    sender = make_end(10)
    with paused_receiver(sender) as (child, pipe, route):
        transfer = OutgoingTransfer(route, page_count=2, timeout_seconds=1, now=0)
        sender.perform(*transfer.send(whole({0: 0, 1: 1}), now=0), *transfer.on_tick(now=1))
        while not transfer.closed:
            event = sender.next_event()
            if getattr(event, "route", route) == route:
                sender.perform(*transfer.on_event(event, 1))
        assert (transfer.committed, transfer.error) == (False, "the peer was silent for 1 s")
        sender.pool[:] = 99
        os.kill(child.pid, signal.SIGCONT)

        def has_ended():
            sender.perform(*(action for event in sender.take_events() for action in answer_unknown_transfer(event)))
            return pipe.poll()

        eventually(has_ended, "the receiver has closed its transfer")
        succeeded, first_page = pipe.recv()
        print("the receiver's page holds", first_page)
        assert first_page != {10}
        assert not succeeded


def test_a_killed_peer_ends_the_sends(make_end):
    sender = make_end(10)
    with paused_receiver(sender) as (child, _, route):
        sender.perform(link.SendPages(route, whole({0: 0, 1: 1})))
        child.kill()
        events = sender.events_until(link.PeerLost)
        ended = [event for event in events if isinstance(event, link.PagesEnded) and event.route == route]
        assert sorted(number for event in ended if event.error for number in event.numbers) == [0, 1]
