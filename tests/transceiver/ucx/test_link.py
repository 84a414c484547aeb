"""The link on real UCX: on one host, with and without direct reads, and over TCP, packed and in pieces."""

import math
import multiprocessing
import os
import queue
import runpy
import signal
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

from support.marked_pools import marked_ends
from support.spans import whole_pages
from support.waiting import PATIENCE_SECONDS, eventually
from transom import TransomError
from transom.proto.codec import Message
from transom.proto.transfer import Cancel, Commit, Refuse
from transom.services.engine.startup.link_converter import GroupPool, LinkConverter
from transom.services.kernels.quantization import kv_rows
from transom.services.kernels.quantization.kv_format import KvFormat
from transom.transceiver import link
from transom.transceiver.cache_specs import BufferSpec, EntrySpec, KvSpec, StateSpec
from transom.transceiver.incoming import IncomingTransfer
from transom.transceiver.link import Route
from transom.transceiver.outgoing import OutgoingTransfer, answer_unknown_transfer
from transom.transceiver.spans import Conversion, Cut, Span
from transom.transceiver.ucx import memory
from transom.transceiver.ucx.driver import Driver
from transom.transceiver.ucx.gpu_memory import GpuMemory
from transom.transceiver.ucx.link import UcxLink
from transom.transceiver.ucx.memory import HostMemory
from transom.transceiver.ucx.pages import PageExchange
from transom.transceiver.ucx.ucp import Pieces

PAGE_BYTES = 256 << 10


class End:
    """A link whose page i is filled with `first_byte` + i. A staging buffer holds two pages."""

    def __init__(
        self, first_byte=0, page_bytes=PAGE_BYTES, secret=b"", buffers=8, kind=HostMemory, converter_of=None, pool=None
    ):
        self.pool = np.arange(first_byte, first_byte + 4, dtype=np.uint8)[:, None].repeat(page_bytes, axis=1)
        if pool is not None:
            self.pool = pool
        self.memory = kind(self.pool, buffers, 2 * page_bytes)
        converter = converter_of(self.pool) if converter_of else None
        self.link = UcxLink(self.memory, loopback_only=True, secret=secret, converter=converter)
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


@pytest.fixture(params=["direct reads", "same host", "tcp", "tcp in pieces"])
def transport(request, monkeypatch):
    monkeypatch.setenv("UCX_CMA_MEMORY_INVALIDATE", "n" if request.param.startswith("tcp") else "y")
    if request.param == "tcp":
        monkeypatch.setattr(memory, "_SMALLEST_PIECE_BYTES", math.inf)
    monkeypatch.setattr(memory, "_SMALLEST_OFFER_BYTES", math.inf if request.param == "same host" else 0)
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


def whole(*pages, first_number=0, page_bytes=PAGE_BYTES):
    return (whole_pages(pages, page_bytes, first_number),)


def send(route, spans):
    return link.SendPages(route, spans, message_bytes=4 * PAGE_BYTES)


def expect(receiver, sender, spans):
    """Returns the sender's route, once the receiver is sure to be expecting."""
    route = Route(sender.address, 7)
    receiver.perform(link.ExpectPages(route, spans), link.SendMessage(route, Cancel()))
    return sender.events_until(link.MessageReceived)[-1].route


@pytest.mark.parametrize("page_bytes", [64, PAGE_BYTES])
@pytest.mark.parametrize("slices_in_a_message", [0, 2])
def test_pages_go_from_pool_to_pool_whichever_side_has_them_in_a_run(make_end, page_bytes, slices_in_a_message):
    sender, receiver = make_end(10, page_bytes), make_end(0, page_bytes)
    route = expect(receiver, sender, whole(3, 2, 0, 1, page_bytes=page_bytes))
    sender.perform(link.SendPages(route, whole(0, 1, 3, 2, page_bytes=page_bytes), slices_in_a_message * page_bytes))
    assert sender.ended_pages(4) == receiver.ended_pages(4) == dict.fromkeys(range(4))
    assert [set(page) for page in receiver.pool] == [{13}, {12}, {11}, {10}]


@pytest.mark.parametrize(
    ("page_bytes", "fault"),
    [(PAGE_BYTES // 2, "which is not some slices of 262144"), (PAGE_BYTES * 2, "not all of them are expected")],
)
def test_a_message_of_the_wrong_length_is_an_error_and_touches_nothing(make_end, transport, page_bytes, fault):
    if transport == "direct reads" and page_bytes > PAGE_BYTES:
        fault = f"an offer has slices of {page_bytes} bytes, not {PAGE_BYTES}"
    sender, receiver = make_end(10, page_bytes), make_end()
    sender.perform(send(expect(receiver, sender, whole(0)), whole(0, page_bytes=page_bytes)))
    assert fault in receiver.ended_pages(1)[0]
    assert not receiver.pool[0].any()


def test_strided_slices_go_in_turn_through_few_buffers_and_only_to_their_rank(make_end):
    def every_other_byte(offsets, first_number=0, rank=0):
        numbers = range(first_number, first_number + len(offsets))
        return Span(numbers, np.array(offsets), Cut(1, rows=PAGE_BYTES // 2, stride_bytes=2), rank)

    sender, receiver = make_end(10, buffers=2), make_end(buffers=2)
    spans = every_other_byte([0, 1, PAGE_BYTES + 1]), every_other_byte([2 * PAGE_BYTES], first_number=3, rank=1)
    odd_bytes = every_other_byte([page * PAGE_BYTES + 1 for page in range(4)])
    sender.perform(link.SendPages(expect(receiver, sender, spans), (odd_bytes,), message_bytes=0))
    assert len(sender.ended_pages(4)) == 4
    assert receiver.ended_pages(3) == {0: None, 1: None, 2: None}
    assert (receiver.pool.reshape(4, -1, 2) == np.array([[10, 11], [1, 12], [2, 2], [3, 3]])[:, None]).all()


def spy_on(monkeypatch, owner, name):
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, mock.create_autospec(method, side_effect=method))
    return getattr(owner, name)


def test_scattered_pages_are_read_on_one_host_and_move_in_pieces_over_tcp(make_end, transport, monkeypatch):
    copies = {name: spy_on(monkeypatch, HostMemory, name) for name in ("read", "gather", "scatter")}
    sender, receiver = make_end(10), make_end()
    halves = Span(range(2), np.array([0, 2 * PAGE_BYTES]), Cut(PAGE_BYTES // 2, rows=2, stride_bytes=PAGE_BYTES))
    sender.perform(send(expect(receiver, sender, (halves,)), whole(3, 1)))
    assert sender.ended_pages(2) == receiver.ended_pages(2) == {0: None, 1: None}
    assert (receiver.pool.reshape(4, 2, -1) == np.array([[13, 0], [13, 1], [11, 2], [11, 3]])[:, :, None]).all()
    expected = {"direct reads": ["read"], "tcp in pieces": []}.get(transport, ["gather", "scatter"])
    assert [name for name, copy in copies.items() for _ in copy.call_args_list] == expected


@pytest.mark.parametrize("transport", ["tcp in pieces"], indirect=True)
@pytest.mark.parametrize(
    ("sent_run", "received_run", "packing"), [(2, 3, []), (1, 2, ["gather"]), (3, 1, ["scatter"])], ids=str
)
def test_each_side_packs_only_short_pieces_and_every_byte_finds_its_place(
    make_end, monkeypatch, sent_run, received_run, packing
):
    copies = {name: spy_on(monkeypatch, HostMemory, name) for name in ("gather", "scatter")}
    slice_bytes, slices, random = 4 << 10, 1500, np.random.default_rng(0)
    sender, receiver = make_end(page_bytes=4 << 20), make_end(page_bytes=4 << 20)
    sender.pool[:] = random.integers(256, size=sender.pool.shape, dtype=np.uint8)
    source, target = sender.pool.reshape(-1, slice_bytes), receiver.pool.reshape(-1, slice_bytes)

    def shuffled_runs(length):
        return random.permutation(np.arange(4092).reshape(-1, length)).ravel()[:slices]

    sent, received, expected = shuffled_runs(sent_run), shuffled_runs(received_run), target.copy()
    expected[received] = source[sent]
    route = expect(receiver, sender, whole(*received, page_bytes=slice_bytes))
    sender.perform(link.SendPages(route, whole(*sent, page_bytes=slice_bytes), message_bytes=8 << 20))
    assert sender.ended_pages(slices) == receiver.ended_pages(slices) == dict.fromkeys(range(slices))
    assert np.array_equal(target, expected)
    assert [name for name, copy in copies.items() if copy.called] == packing


@pytest.mark.parametrize(
    ("transport", "change"),
    [("direct reads", {"proof": bytes(16)}), ("direct reads", {"proof_address": 1}), ("tcp", {})],
    ids=["another process", "an unreadable process", "another host"],
    indirect=["transport"],
)
def test_an_offer_that_cannot_be_trusted_is_declined_once_and_the_pages_are_sent(make_end, monkeypatch, change):
    reads = spy_on(monkeypatch, HostMemory, "read")
    sender, receiver = make_end(10), make_end()
    honest_offer = sender.memory.offer
    sender.memory.offer = mock.Mock(side_effect=lambda span: honest_offer(span).model_copy(update=change))
    sender.link._endpoints.is_on_this_host = lambda peer: True
    route = expect(receiver, sender, whole(0, 1, 2, 3))
    for first_number, pages in ((0, (3, 2)), (2, (1, 0))):
        sender.perform(send(route, whole(*pages, first_number=first_number)))
        assert set(sender.ended_pages(2).values()) == set(receiver.ended_pages(2).values()) == {None}
    assert [set(page) for page in receiver.pool] == [{13}, {12}, {11}, {10}]
    assert (sender.memory.offer.call_count, reads.call_count) == (1, 0)


@pytest.mark.parametrize("transport", ["direct reads"], indirect=True)
@pytest.mark.parametrize("bad_slice", [0, 3])
def test_a_read_that_fails_halfway_is_an_error(make_end, bad_slice):
    def offer(span):
        honest = HostMemory.offer(sender.memory, span)
        addresses = np.frombuffer(honest.addresses, np.int64).copy()
        addresses[bad_slice] = 0
        return honest.model_copy(update={"addresses": addresses.tobytes()})

    sender, receiver = make_end(10), make_end()
    sender.memory.offer = offer
    sender.perform(send(expect(receiver, sender, whole(0, 1, 2, 3)), whole(3, 2, 1, 0)))
    assert all("the sender's memory" in error for error in receiver.ended_pages(4).values())


class PretendedGpuMemory(GpuMemory):
    """The GPU's code on CPU tensors, which UCXX describes only as NumPy arrays."""

    is_on_gpu = False

    def __init__(self, pool, *staging):
        super().__init__(torch.from_numpy(pool), *staging)
        self.buffers = [buffer.numpy() for buffer in self.buffers]

    def gather(self, span, buffer):
        super().gather(span, torch.from_numpy(buffer))

    def scatter(self, buffer, span):
        super().scatter(torch.from_numpy(buffer), span)


def lies_in(pool, buffer):
    address = buffer.vectors[0, 0] if isinstance(buffer, Pieces) else buffer.ctypes.data
    return 0 <= address - pool.ctypes.data < pool.nbytes


@pytest.mark.parametrize("gpu_side", ["sender", "receiver"])
@pytest.mark.parametrize("message_bytes", [0, 2 * PAGE_BYTES])
def test_a_gpu_pairs_with_a_cpu_and_shows_ucx_only_its_buffers(make_end, monkeypatch, gpu_side, message_bytes):
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    sends, receives = spy_on(monkeypatch, Driver, "send"), spy_on(monkeypatch, Driver, "receive")
    kinds = {"sender": HostMemory, "receiver": HostMemory, gpu_side: PretendedGpuMemory}
    ends = {"sender": make_end(10, kind=kinds["sender"]), "receiver": make_end(kind=kinds["receiver"])}
    sender, receiver = ends.values()
    sender.perform(link.SendPages(expect(receiver, sender, whole(0, 1, 3, 2)), whole(0, 1, 2, 3), message_bytes))
    assert sender.ended_pages(4) == receiver.ended_pages(4) == dict.fromkeys(range(4))
    assert [set(page) for page in receiver.pool] == [{10}, {11}, {13}, {12}]

    shown = [call.args[2] for call in sends.call_args_list + receives.call_args_list]
    is_shown = {name: any(lies_in(end.pool, buffer) for buffer in shown) for name, end in ends.items()}
    assert is_shown == {"sender": True, "receiver": True, gpu_side: False}


@pytest.mark.skipif(torch.cuda.is_available(), reason="UCX has cuda_copy here")
def test_a_gpus_pool_is_refused_when_ucx_cannot_reach_it():
    with mock.patch.dict(os.environ):
        with pytest.raises(TransomError, match="UCX has no CUDA transport"):
            Driver(is_device_memory=True, loopback_only=True)
        assert (os.environ["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"], os.environ["UCX_RNDV_SCHEME"]) == ("on", "get_zcopy")


INT8 = KvFormat("int8", 64)
ROWS_IN_A_PAGE = PAGE_BYTES // (4 * INT8.head_size)
NARROW_PAGE_BYTES = ROWS_IN_A_PAGE * INT8.row_bytes


def float_rows(pool):
    return torch.from_numpy(pool).view(torch.float32).view(4, ROWS_IN_A_PAGE, INT8.head_size)


def narrowing(pool):
    return LinkConverter([GroupPool(float_rows(pool), None, {"int8": INT8})])


def narrowed(*pages):
    return tuple(replace(span, conversion=Conversion("int8", NARROW_PAGE_BYTES)) for span in whole(*pages))


@pytest.mark.parametrize("kind", [HostMemory, PretendedGpuMemory])
def test_pages_are_narrowed_into_an_8_bit_pool_and_widened_on_their_way_back(make_end, monkeypatch, kind):
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    wide, narrow = make_end(kind=kind, converter_of=narrowing), make_end(page_bytes=NARROW_PAGE_BYTES)
    rows = kv_rows.encode(float_rows(wide.pool).normal_(), INT8)
    in_narrow_pool = whole(0, 1, 2, 3, page_bytes=NARROW_PAGE_BYTES)

    wide.perform(link.SendPages(expect(narrow, wide, in_narrow_pool), narrowed(1, 2, 3, 0), 2 * NARROW_PAGE_BYTES))
    assert wide.ended_pages(4) == narrow.ended_pages(4) == dict.fromkeys(range(4))
    assert narrow.pool.tobytes() == rows[[1, 2, 3, 0]].numpy().tobytes()

    narrow.perform(send(expect(wide, narrow, narrowed(0, 1, 2, 3)), in_narrow_pool))
    assert wide.ended_pages(4) == narrow.ended_pages(4) == dict.fromkeys(range(4))
    assert torch.equal(float_rows(wide.pool), kv_rows.decode(rows[[1, 2, 3, 0]], INT8))


def test_two_links_that_pack_for_each_other_do_not_deadlock(make_end):
    one, other = make_end(10, buffers=2), make_end(20, buffers=2)
    forth, back = expect(other, one, whole(*[3, 2] * 9)), expect(one, other, whole(*[3, 2] * 9))
    one.perform(send(forth, whole(*[1, 0] * 9)))
    other.perform(send(back, whole(*[1, 0] * 9)))
    for end in (one, other):
        sent_and_received = 0
        while sent_and_received < 2 * 18:
            event = end.events_until(link.PagesEnded)[-1]
            assert event.error is None
            sent_and_received += len(event.numbers)
    assert (set(one.pool[3]), set(other.pool[3])) == ({21}, {11})


@pytest.mark.parametrize("speed", ["10GBps", "1MBps"])
def test_the_transport_that_pages_take_is_reported_rather_than_the_best_lane(make_end, monkeypatch, transport, speed):
    # If UCX thinks direct copies slow, it opens their lane, and still sends the bytes through its sockets.
    monkeypatch.setenv("UCX_CMA_BW", speed)
    page_bytes = 2 << 20
    sender, receiver = make_end(10, page_bytes), make_end(0, page_bytes)
    spans = whole(0, 1, page_bytes=page_bytes)
    sender.perform(send(expect(receiver, sender, spans), spans))
    assert sender.ended_pages(2) == receiver.ended_pages(2)
    assert sender.link._endpoints.is_on_this_host(receiver.address) != transport.startswith("tcp")
    used = "cma" if transport == "direct reads" or (transport, speed) == ("same host", "10GBps") else "tcp"
    assert (sender.link.transports, receiver.link.transports) == ({receiver.address: used}, {sender.address: used})
    sender.perform(link.Disconnect(receiver.address, "gone"))
    sender.events_until(link.PeerLost)
    assert not sender.link.transports


def test_late_and_unknown_pages_are_dropped_and_their_sends_end(make_end):
    sender, receiver = make_end(10), make_end()
    route = expect(receiver, sender, whole(0))
    receiver.perform(link.StopExpecting(Route(sender.address, 7)))
    assert isinstance(receiver.next_event(), link.Drained)
    sender.perform(send(route, whole(0) + whole(1, first_number=5)))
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
            back = expect(receiver, sender, whole(0, 1))
        sender.perform(send(back, whole(0)))
        assert receiver.ended_pages(1) == sender.ended_pages(1) == {0: None}
        descriptors.append(psutil.Process().num_fds())
    assert descriptors[-1] <= descriptors[1] + 4
    sender.freeze_after(send(back, whole(1, first_number=1)))
    time.sleep(0.2)  # for the receive to be posted; if it is not, there is merely less to test
    receiver.perform(link.Disconnect(sender.address, "silent"), link.StopExpecting(route))
    assert receiver.events_until(link.Drained)[-1].route == route


@pytest.mark.parametrize("transport", ["tcp"], indirect=True)
def test_reconnections_from_both_sides_at_once_leave_no_sockets_behind(make_end):
    def sockets():
        return {(each.laddr, each.raddr): each.status for each in psutil.Process().net_connections()}

    def half_closed():
        return [key for key, status in sockets().items() if status == psutil.CONN_CLOSE_WAIT and key not in earlier]

    earlier = sockets()
    ends, random = (make_end(), make_end()), np.random.default_rng(0)
    for _ in range(1500):
        end, peer = random.permutation(ends)
        gives_up = random.random() < 0.3
        message = link.SendMessage(Route(peer.address, 1), Cancel())
        end.perform(link.Disconnect(peer.address, "silent") if gives_up else message)
        time.sleep(random.random() / 1000)
    eventually(lambda: not half_closed(), "no socket is left half closed")


def test_a_sender_that_thaws_writes_nothing_into_buffers_that_were_taken_back(make_end):
    sender, receiver = make_end(10), make_end()
    route = expect(receiver, sender, whole(3, 1, 0))
    sender.perform(send(route, whole(0)))
    assert receiver.ended_pages(1) == sender.ended_pages(1) == {0: None}
    sender.freeze_after(send(route, whole(1, 2, first_number=1)))
    time.sleep(0.2)  # for the receive to be posted; if it is not, there is merely less to test
    receiver.perform(link.Disconnect(sender.address, "silent"), link.StopExpecting(Route(sender.address, 7)))
    receiver.events_until(link.Drained)
    taken_back = (receiver.pool, *receiver.memory.buffers)
    for each in taken_back:
        each[:] = 99
    sender.thawed.set()
    # By the time that a new transfer has come through, the old one has had its chance.
    again = Route(sender.address, 8)
    receiver.perform(link.ExpectPages(again, whole(2)), link.SendMessage(again, Cancel()))
    sender.perform(send(sender.events_until(link.MessageReceived)[-1].route, whole(3)))
    assert receiver.ended_pages(1) == {0: None}
    assert set(receiver.pool[2]) == {13}
    receiver.pool[2] = 99
    assert all((each == 99).all() for each in taken_back)


@pytest.mark.parametrize(
    ("transport", "pages"),
    [
        pytest.param("tcp", (0, 1), id="a run-tcp"),
        pytest.param("tcp in pieces", (0, 1), id="a run-tcp in pieces"),
        # Here UCX can take 40 seconds to report the broken connection.
        pytest.param("tcp", (1, 0), id="scattered-tcp", marks=pytest.mark.wide),
        pytest.param("tcp in pieces", (1, 0), id="scattered-tcp in pieces"),
    ],
    indirect=["transport"],
)
def test_giving_up_in_the_middle_of_a_message_breaks_that_connection_and_no_other(make_end, pages):
    page_bytes, count = 4 << 20, 16
    sender, receiver, other = make_end(10, page_bytes), make_end(0, page_bytes), make_end(0, page_bytes)
    spans = whole(*pages * (count // 2), page_bytes=page_bytes)

    def transfer_to(end):
        end.pool[:] = 0
        sender.perform(link.SendPages(expect(end, sender, spans), spans, 2 * page_bytes))
        assert sender.ended_pages(count) == end.ended_pages(count) == dict.fromkeys(range(count))
        assert (end.pool[:2] == sender.pool[:2]).all()

    transfer_to(receiver)
    transfer_to(other)
    route = expect(receiver, sender, spans)
    receiver.freeze_after(link.SendMessage(Route(sender.address, 7), Commit()))
    sender.perform(link.SendPages(route, spans, 2 * page_bytes))
    time.sleep(0.2)  # for the pages to be announced
    # The receiver gets one turn, in which it asks for the pages, and freezes again on the message behind them.
    sender.perform(link.SendMessage(route, Cancel()))
    time.sleep(0.1)
    receiver.thawed.set()
    receiver.thawed.clear()
    receiver.events_until(link.MessageReceived)
    time.sleep(0.2)  # for the socket to fill; if it does not, there is merely less to test
    sender.perform(link.Disconnect(receiver.address, "silent"))
    assert any(sender.ended_pages(count).values())

    receiver.thawed.set()
    assert "the connection broke" in receiver.events_until(link.PeerLost)[-1].reason
    receiver.perform(link.StopExpecting(Route(sender.address, 7)))
    receiver.events_until(link.Drained)

    assert not other.take_events()
    transfer_to(other)
    transfer_to(receiver)


def test_a_message_without_the_cluster_token_is_dropped(make_end, caplog):
    stranger, friend, end = make_end(), make_end(secret=b"token"), make_end(secret=b"token")
    stranger.perform(link.SendMessage(Route(end.address, 1), Cancel()))
    eventually(lambda: "not signed with this worker's --cluster-token" in caplog.text, "the message is dropped")
    friend.perform(link.SendMessage(Route(end.address, 2), Cancel()))
    assert end.next_event().route == Route(friend.address, 2)


def test_a_damaged_address_never_reaches_ucx(make_end):
    end = make_end()
    end.perform(send(Route(end.address[:-9], 1), whole(0)))
    assert end.next_event().reason == "the peer cannot be reached: the peer's UCX address is damaged"
    assert end.ended_pages(1)[0] is not None


def test_a_strided_pool_is_refused():
    with pytest.raises(ValueError, match="contiguous"):
        HostMemory(np.zeros((4, 64), np.uint8)[:, ::2], 2, 64)


def receive_in_child(pipe, sender):
    end = End()
    # One whole page first, so that UCX has finished connecting.
    end.perform(link.ExpectPages(Route(sender, 6), whole(3)), link.SendMessage(Route(sender, 6), Cancel()))
    end.ended_pages(1)
    transfer = IncomingTransfer(Route(sender, 7), whole(0, 1), timeout_seconds=2, now=time.monotonic())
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
    # The child runs this file by its path, since an installed package that is called `tests` would hide its name.
    variables = {"child_arguments": (theirs, sender.address)}
    child = processes.Process(target=runpy.run_path, args=(__file__, variables, "__main__"))
    child.start()
    try:
        sender.perform(send(sender.next_event().route, whole(0)))
        route = sender.events_until(link.MessageReceived)[-1].route
        os.kill(child.pid, signal.SIGSTOP)
        eventually(lambda: psutil.Process(child.pid).status() == psutil.STATUS_STOPPED, "the receiver has stopped")
        yield child, ours, route
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize("pages", [pytest.param((0, 1), marks=pytest.mark.wide), (0, 2)], ids=["a run", "scattered"])
def test_a_paused_receiver_does_not_trust_pages_that_the_sender_has_reused(make_end, pages):
    sender = make_end(10)
    with paused_receiver(sender) as (child, pipe, route):
        transfer = OutgoingTransfer(route, slice_count=2, message_bytes=2 * PAGE_BYTES, timeout_seconds=1, now=0)
        sender.perform(*transfer.send(whole(*pages), now=0))
        time.sleep(0.2)  # for the send to be posted; if it is not, there is merely less to test
        sender.perform(*transfer.on_tick(now=1))
        while not transfer.closed:
            event = sender.next_event()
            if getattr(event, "route", route) == route:
                sender.perform(*transfer.on_event(event, 1))
        assert (transfer.committed, transfer.error) == (False, "the peer was silent for 1 s")
        for reused in (sender.pool, *sender.memory.buffers):
            reused[:] = 99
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
        sender.perform(send(route, whole(*[1, 0] * 9)))
        child.kill()
        failed = []
        while len(failed) < 18:
            event = sender.events_until(link.PagesEnded)[-1]
            failed += event.numbers if event.error and event.route == route else ()
        assert sorted(failed) == list(range(18))


def test_a_frozen_receiver_does_not_keep_the_buffers_from_a_live_one(make_end):
    sender, live = make_end(10), make_end()
    with paused_receiver(sender) as (_, _, route):
        sender.perform(send(route, whole(*[1, 0] * 20)))
        sender.perform(send(expect(live, sender, whole(*[3, 2] * 20)), whole(*[1, 0] * 20)))
        assert set(live.ended_pages(40).values()) == {None}
        assert [set(page) for page in live.pool[2:]] == [{10}, {11}]


if __name__ == "__main__":
    receive_in_child(*globals()["child_arguments"])


@pytest.mark.parametrize("kind", [HostMemory, PretendedGpuMemory])
def test_a_state_and_kv_of_two_shapes_cross_in_few_messages_between_unequal_pages(
    make_end, monkeypatch, transport, kind
):
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    receives, reads = spy_on(monkeypatch, PageExchange, "accept"), spy_on(monkeypatch, HostMemory, "read")
    caches = [StateSpec(2, 3, 10, 12, 3)] * 7 + [KvSpec(4, 8, window=20)] * 3 + [KvSpec(2, 6)] * 5
    source, target, expected = marked_ends(caches, 45, (1, 8), (1, 16))
    assert source.layout.page_bytes != target.layout.page_bytes
    sender, receiver = (make_end(pool=end.pools[0], kind=kind) for end in (source, target))

    route = expect(receiver, sender, target.spans(source, target, ()))
    sender.perform(send(route, source.spans(source, target, ())))
    slices = source.plan(source, target).slice_count
    assert sender.ended_pages(slices) == receiver.ended_pages(slices) == dict.fromkeys(range(slices))
    assert np.array_equal(target.pools, expected)
    # One for the matrices, the tails, and each group of KV.
    assert receives.call_count + reads.call_count == 4
    assert (reads.call_count >= 2) == (transport == "direct reads" and kind is HostMemory)


@pytest.mark.parametrize("kind", [HostMemory, PretendedGpuMemory])
def test_slices_in_many_pieces_cross_between_unequal_pages(make_end, monkeypatch, transport, kind):
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    reads = spy_on(monkeypatch, HostMemory, "read")
    caches = [EntrySpec(6, 4)] * 5 + [EntrySpec(10, 12)] * 3 + [BufferSpec(6, 4, overlaps=True)] * 8
    source, target, expected = marked_ends(caches, 61, (1, 16), (1, 32))
    sender, receiver = (make_end(pool=end.pools[0], kind=kind) for end in (source, target))

    route = expect(receiver, sender, target.spans(source, target, ()))
    sender.perform(send(route, source.spans(source, target, ())))
    slices = source.plan(source, target).slice_count
    assert sender.ended_pages(slices) == receiver.ended_pages(slices) == dict.fromkeys(range(slices))
    assert np.array_equal(target.pools, expected)
    assert bool(reads.call_count) == (transport == "direct reads" and kind is HostMemory)


@pytest.mark.parametrize("transport", ["direct reads", "tcp in pieces"], indirect=True)
@pytest.mark.parametrize("has_head", [(True, True), (True, False), (False, True)], ids=["both", "sender", "receiver"])
def test_the_small_pages_of_a_worker_with_a_drafter_pair_with_any(make_end, monkeypatch, transport, has_head):
    reads = spy_on(monkeypatch, HostMemory, "read")
    layer = KvSpec(2, 8)
    options = [(1, 8, None, 1, (0,), (layer.as_draft(),) if each else ()) for each in has_head]
    source, target, expected = marked_ends([layer] * 44, 29, *options)
    sender, receiver = (make_end(pool=end.pools[0]) for end in (source, target))

    route = expect(receiver, sender, target.spans(source, target, ()))
    sender.perform(send(route, source.spans(source, target, ())))
    slices = source.plan(source, target).slice_count
    assert sender.ended_pages(slices) == receiver.ended_pages(slices) == dict.fromkeys(range(slices))
    assert np.array_equal(target.pools, expected)
    assert bool(reads.call_count) == (transport == "direct reads")
