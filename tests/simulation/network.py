"""UCX at its worst. Things are delayed, reordered and lost, and a message is read when it lands, not when it is sent.

Only UCX and the memory are replaced. Splitting spans into messages, claiming them, lending staging buffers and
offering direct reads is the real link's code.
"""

from dataclasses import dataclass

import numpy as np

from simulation.precision import Converter, Precision
from transom.proto.capabilities import Capability
from transom.proto.transfer import PROOF_BYTES, ReadOffer
from transom.transceiver import link
from transom.transceiver.link import Route
from transom.transceiver.ucx import framing
from transom.transceiver.ucx.direct_reads import Offers
from transom.transceiver.ucx.pages import PageExchange
from transom.transceiver.ucx.staging import StagingBuffers

SHARE_THAT_CANNOT_PACK = 0.2


@dataclass
class Region:
    """Equal runs of bytes in a memory model's device or in a staging buffer, each as (page, offset in it)."""

    store: dict
    runs: list
    run_bytes: int

    def __len__(self):
        return len(self.runs) * self.run_bytes

    def __getitem__(self, cut):
        """The start of a staging buffer, which is one run."""
        assert cut.stop <= self.run_bytes, "a message is larger than a staging buffer"
        return Region(self.store, self.runs, cut.stop)

    def read(self):
        """What it holds, by offset from its start."""
        return {
            index * self.run_bytes + offset - start: kv
            for index, (page, start) in enumerate(self.runs)
            for offset, kv in self.store.get(page, {}).items()
            if start <= offset < start + self.run_bytes
        }

    def write(self, contents):
        for page, start in self.runs:
            slots = self.store.get(page, {}).items()
            self.store[page] = {offset: kv for offset, kv in slots if not start <= offset < start + self.run_bytes}
        for offset, kv in contents.items():
            page, start = self.runs[offset // self.run_bytes]
            self.store[page][start + offset % self.run_bytes] = kv

    def copy_from(self, source):
        assert len(self) == len(source)
        self.write(source.read())

    def spoil(self):
        self.write({})


class Memory:
    """A worker's pool and buffers. One that is on a GPU moves nothing in place."""

    def __init__(self, network, worker, buffer_count, is_on_gpu):
        self._network, self._device, self.is_on_gpu = network, worker.memory.device, is_on_gpu
        layout = worker.shape.layout
        self._page_bytes = layout.page_bytes
        self._process_id = len(network.workers)
        buffer_bytes = max(3 * layout.page_bytes, layout.largest_slice_bytes)
        self.buffers = [Region({}, [(0, 0)], buffer_bytes) for _ in range(buffer_count)]

    def as_run(self, span):
        return None if self.is_on_gpu or span.as_run() is None else self._region(span)

    def as_pieces(self, span):
        # As with real memory, only some scattered messages are worth moving in place.
        return None if self.is_on_gpu or span.numbers[0] % 2 else self._region(span)

    def gather(self, span, buffer):
        buffer.copy_from(self._region(span))

    def scatter(self, buffer, span):
        self._region(span).copy_from(buffer)

    def offer(self, span):
        if self.is_on_gpu:
            return None
        addresses = span.offsets.tobytes()
        fields = {"first_number": span.numbers[0], "slice_bytes": span.cut.piece_bytes, "addresses": addresses}
        return ReadOffer(process_id=self._process_id, proof=bytes(PROOF_BYTES), proof_address=1, **fields)

    def can_read(self, offer):
        return not self.is_on_gpu

    def read(self, offer, span):
        self._network.direct_reads += 1
        sender = list(self._network.workers.values())[offer.process_id - 1]
        if sender.is_dead:
            return "no such process"
        runs = self._runs(np.frombuffer(offer.addresses, np.int64))
        self._region(span).copy_from(Region(sender.memory.device, runs, offer.slice_bytes))

    def _region(self, span):
        return Region(self._device, self._runs(span.rows() * span.cut.step_bytes), span.cut.row_bytes)

    def _runs(self, offsets):
        return [divmod(offset, self._page_bytes) for offset in offsets.tolist()]


@dataclass(eq=False)
class Send:
    """A posted message of slices. It is also what the receiver sees when the message announces itself."""

    sender: "Link"
    peer: bytes
    buffer: Region
    on_end: object

    @property
    def length(self):
        return len(self.buffer)


class Link:
    """One worker's PageExchange, for which it plays the driver and the endpoints."""

    def __init__(self, network, worker):
        self.network, self.clock, self.worker = network, network.clock, worker
        pick = self.clock.random.choice
        memory = Memory(network, worker, pick([2, 3, 8]), pick([False, True]))
        self.staging = StagingBuffers(memory.buffers)
        self.offers = Offers()
        converter = Converter(memory, worker.memory.dtype)
        self.pages = PageExchange(memory, self, self, self.staging, self.offers, self.send_message, converter)
        self.host = pick(["one", "another"])
        self.sends = {}
        self.before_next_pages = []
        """Called once, when pages are next sent or offered to this worker."""

    def turn(self, action, *arguments):
        """Go once round the link's thread, beginning with `action`."""
        action(*arguments)
        while self.staging.hand_out():
            pass
        self.pages.report_ended(self.report)

    def turn_after(self, seconds, action, *arguments):
        self.clock.after(seconds, self.worker.do, self.turn, action, *arguments)

    def report(self, event):
        self.clock.after(0, self.worker.tell, event)

    def send(self, peer, buffer, tag, on_end):
        send = Send(self, peer, buffer, on_end)
        self.sends[send] = None
        self.network.packed_messages += len(buffer) > self.worker.shape.layout.largest_slice_bytes
        receiver = self.network.links[peer]
        receiver.announce_pages()
        if self.network.gets_through(self.worker.address, peer):
            receiver.turn_after(self.clock.latency(), receiver.pages.accept, send, *framing.split_tag(tag))

    def send_message(self, route, message, on_end):
        peer = self.network.links[route.peer]
        if isinstance(message, ReadOffer):
            peer.announce_pages()
        if self.network.gets_through(self.worker.address, route.peer):
            back = Route(self.worker.address, route.transfer_id)
            peer.turn_after(self.clock.latency(), peer.pages.on_message, back, message)

    def announce_pages(self):
        while self.before_next_pages:
            self.before_next_pages.pop()()

    def is_on_this_host(self, peer):
        return self.network.links[peer].host == self.host

    def is_over_tcp(self, peer):
        return not self.is_on_this_host(peer)

    def receive(self, send, buffer, on_end):
        self.turn_after(self.clock.latency(), self._land, send, buffer, on_end)

    def discard(self, send):
        send.sender.turn_after(self.clock.latency(), send.sender.end_send, send, None)

    def watch_transport(self, peer, size_bytes, on_end):
        return on_end

    def end_send(self, send, error):
        if send in self.sends:
            del self.sends[send]
            send.on_end(error)

    def disconnect(self, peer, reason):
        self.staging.abandon(peer, reason)
        self.offers.abandon(peer)
        self.report(link.PeerLost(peer, reason))
        for send in self.sends:
            if send.peer == peer:
                self.turn_after(self.clock.latency(), self.end_send, send, "cancelled")

    def _land(self, send, buffer, on_end):
        has_broken = send.sender.worker.is_dead or self.clock.random.random() < self.network.loss_rate
        error = "it broke" if has_broken else None
        if has_broken:
            buffer.spoil()
        else:
            buffer.copy_from(send.buffer)
        on_end(error)
        send.sender.turn_after(self.clock.latency(), send.sender.end_send, send, error)


class Network:
    def __init__(self, clock, loss_rate):
        self.clock, self.loss_rate = clock, loss_rate
        self.workers, self.links, self.cut = {}, {}, set()
        self.packed_messages = self.direct_reads = 0

    def join(self, worker):
        self.workers[worker.address] = worker
        if not worker.memory:
            return
        self.links[worker.address] = Link(self, worker)
        if self.clock.random.random() < SHARE_THAT_CANNOT_PACK:
            info = worker.engine.info
            lacking = {Capability.PACKED_TRANSFER}
            if (info.kv_cache_dtype, info.transfer_dtype) == Precision():
                lacking.add(Capability.NARROW_TRANSFER)
            capabilities = tuple(each for each in info.capabilities if each not in lacking)
            worker.engine.info = info.model_copy(update={"capabilities": capabilities})

    def on_death(self, dead):
        for each in self.links.values():
            if self.clock.random.random() < 0.7:  # a host that loses power says nothing
                each.turn_after(self.clock.latency(), each.disconnect, dead.address, "it died")

    def gets_through(self, sender, receiver):
        return not {sender, receiver} & self.cut and self.clock.random.random() >= self.loss_rate

    def perform(self, worker, action):
        if isinstance(action, link.SendMessage):
            peer, transfer_id = action.route
            event = link.MessageReceived(Route(worker.address, transfer_id), action.message)
            if self.gets_through(worker.address, peer):
                self.clock.after(self.clock.latency(), self.workers[peer].tell, event)
        elif worker.memory:
            self._perform_on_pages(self.links[worker.address], action)
        else:
            self._pretend(worker, action)

    def _perform_on_pages(self, own, action):
        match action:
            case link.SendPages(route, spans, message_bytes):
                for span in spans:
                    own.turn(own.pages.send, route, span, message_bytes)
            case link.ExpectPages(route, spans):
                own.turn(own.pages.expect, route, spans)
            case link.StopExpecting(route):
                own.turn(own.pages.stop_expecting, route)
            case link.Disconnect(peer, reason):
                own.turn(own.disconnect, peer, reason)
                address, other = own.worker.address, self.links[peer]
                # The peer notices only if the socket was busy.
                if self.clock.random.random() < 0.5 and self.gets_through(address, peer):
                    other.turn_after(self.clock.latency(), other.disconnect, address, "the connection broke")

    def _pretend(self, worker, action):
        """Where contents are not tracked, pages just arrive, together."""
        match action:
            case link.SendPages(route, spans):
                back = Route(worker.address, route.transfer_id)
                numbers = tuple(number for span in spans for number in span.numbers)
                self.clock.after(0.005, self.workers[route.peer].tell, link.PagesEnded(back, numbers))
                self.clock.after(0.005, worker.tell, link.PagesEnded(route, numbers))
            case link.StopExpecting(route):
                self.clock.after(0, worker.tell, link.Drained(route))
            case link.Disconnect(peer, reason):
                self.clock.after(0, worker.tell, link.PeerLost(peer, reason))
