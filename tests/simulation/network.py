"""UCX at its worst. Things are delayed, reordered and lost, and a message is read when it lands, not when it is sent.

Only UCX and the memory are replaced. Splitting spans into messages, claiming them, lending staging buffers and
offering direct reads is the real link's code. Each rank has a link of its own, and the real Fanout joins them.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from simulation.precision import Converter, Precision
from transom.proto.capabilities import Capability
from transom.proto.transfer import PROOF_BYTES, ReadOffer
from transom.transceiver import link
from transom.transceiver.fanout import Fanout, Output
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
    """A rank's pool and buffers. One that is on a GPU moves nothing in place."""

    def __init__(self, network, pool, buffer_count, buffer_bytes, is_on_gpu):
        self._network, self._pool, self.is_on_gpu = network, pool, is_on_gpu
        self._process_id = len(network.links) + 1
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
        if self.is_on_gpu or not span.cut.is_contiguous:
            return None
        addresses = span.offsets.tobytes()
        fields = {"first_number": span.numbers[0], "slice_bytes": span.cut.piece_bytes, "addresses": addresses}
        return ReadOffer(process_id=self._process_id, proof=bytes(PROOF_BYTES), proof_address=1, **fields)

    def can_read(self, offer):
        return not self.is_on_gpu

    def read(self, offer, span):
        self._network.direct_reads += 1
        sender = list(self._network.links.values())[offer.process_id - 1]
        if sender.is_dead:
            return "no such process"
        runs = _runs(sender.pool, np.frombuffer(offer.addresses, np.int64))
        self._region(span).copy_from(Region(sender.pool.device, runs, offer.slice_bytes))

    def _region(self, span):
        return Region(self._pool.device, _runs(self._pool, span.rows() * span.cut.step_bytes), span.cut.row_bytes)


def _runs(pool, offsets):
    return [divmod(offset, pool.layout.page_bytes) for offset in offsets.tolist()]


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
    """One rank's PageExchange, for which it plays the driver and the endpoints."""

    def __init__(self, network, worker, rank, report):
        self.network, self.clock, self.worker = network, network.clock, worker
        self.rank, self.address, self.pool = rank, worker.addresses[rank], worker.memories[rank]
        self.report = report
        pick = self.clock.random.choice
        layout = worker.shape.layout
        buffer_bytes = worker.shape.message_bytes or max(3 * layout.page_bytes, layout.largest_slice_bytes)
        memory = Memory(network, self.pool, pick([2, 3, 8]), buffer_bytes, pick([False, True]))
        self.staging = StagingBuffers(memory.buffers)
        self.offers = Offers()
        converter = Converter(memory, self.pool.dtype)
        self.pages = PageExchange(memory, self, self, self.staging, self.offers, self.send_message, converter)
        self.host = pick(["one", "another"])
        self.sends = {}
        self.before_next_pages = []
        """Called once, when pages are next sent or offered to this rank."""
        self.has_died_alone = False
        self._frozen_until = 0.0
        self._postponed = []
        self._other_ranks = defaultdict(dict)

    @property
    def is_dead(self):
        return self.has_died_alone or self.worker.is_dead

    def freeze(self, seconds):
        """Stop this link alone."""
        self._frozen_until = self.clock.now + seconds
        self.turn_after(seconds, lambda: None)

    def turn(self, action, *arguments):
        """Go once round the link's thread, beginning with `action`."""
        self._postponed.append((action, *arguments))
        while self._postponed and self.clock.now >= self._frozen_until and not self.has_died_alone:
            self._turn(*self._postponed.pop(0))

    def _turn(self, action, *arguments):
        action(*arguments)
        while self.staging.hand_out():
            pass
        self.pages.report_ended(self.report)

    def turn_after(self, seconds, action, *arguments):
        self.clock.after(seconds, self.worker.do, self.turn, action, *arguments)

    def perform(self, action):
        match action:
            case link.SendMessage():
                if not self.has_died_alone:
                    self.network.carry(self.address, action)
            case link.SendPages(route, spans, message_bytes):
                for span in self._own_spans(route, spans):
                    self.turn(self.pages.send, route, span, message_bytes)
            case link.ExpectPages(route, spans):
                self.turn(self._expect, route, self._own_spans(route, spans))
            case link.StopExpecting(route):
                self.turn(self.pages.stop_expecting, route)
            case link.Disconnect(peer, reason):
                self.turn(self._hang_up, peer, reason)

    def _own_spans(self, route, spans):
        own = [span for span in spans if span.rank == self.rank]
        self._other_ranks[route.peer] |= dict.fromkeys(span.peer for span in own if span.peer)
        return own

    def _expect(self, route, spans):
        self.pages.expect(route, spans)
        if self.rank:
            self.report(link.Expecting(route))

    def _hang_up(self, peer, reason):
        closed = [peer, *self._other_ranks[peer]]
        self.disconnect(peer, reason)
        for address in closed:
            # The peer notices only if the socket was busy.
            if self.clock.random.random() < 0.5 and self.network.gets_through(self.address, address):
                other = self.network.links[address]
                other.turn_after(self.clock.latency(), other.disconnect, self.address, "the connection broke")

    def send(self, peer, buffer, tag, on_end):
        send = Send(self, peer, buffer, on_end)
        self.sends[send] = None
        self.network.packed_messages += len(buffer) > self.worker.shape.layout.largest_slice_bytes
        receiver = self.network.links[peer]
        receiver.announce_pages()
        if self.network.gets_through(self.address, peer):
            receiver.turn_after(self.clock.latency(), receiver.pages.accept, send, *framing.split_tag(tag))

    def send_message(self, route, message, on_end):
        peer = self.network.links[route.peer]
        if isinstance(message, ReadOffer):
            peer.announce_pages()
        if self.network.gets_through(self.address, route.peer):
            back = Route(self.address, route.transfer_id)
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
        closed = [peer, *self._other_ranks.pop(peer, ())]
        for address in closed:
            self.offers.abandon(address)
        self.report(link.PeerLost(peer, reason))
        for send in self.sends:
            if send.peer in closed:
                self.turn_after(self.clock.latency(), self.end_send, send, "cancelled")

    def _land(self, send, buffer, on_end):
        has_broken = send.sender.is_dead or self.clock.random.random() < self.network.loss_rate
        error = "it broke" if has_broken else None
        if has_broken:
            buffer.spoil()
        else:
            buffer.copy_from(send.buffer)
        on_end(error)
        send.sender.turn_after(self.clock.latency(), send.sender.end_send, send, error)


class Pipe:
    """Between a follower and the first rank. It delays what it carries, but keeps the order."""

    def __init__(self, worker):
        self._worker = worker
        self._busy_until = 0.0

    def carry(self, action, *arguments):
        clock = self._worker.clock
        self._busy_until = max(self._busy_until + 1e-9, clock.now + clock.latency() / 4)
        clock.after(self._busy_until - clock.now, self._worker.do, action, *arguments)


class RankLinks:
    """A worker's links, joined as a RankGroup joins them."""

    def __init__(self, network, worker):
        self._worker = worker
        ranks = len(worker.addresses)
        self._fanout = Fanout(ranks)
        self._links = []
        self._pipes_to_followers = [Pipe(worker) for _ in range(1, ranks)]
        self._pipes_to_first = [Pipe(worker) for _ in range(ranks)]
        for rank, address in enumerate(worker.addresses):
            network.links[address] = Link(network, worker, rank, partial(self._report, rank))
            self._links.append(network.links[address])

    def take(self, item):
        """An action of the engine, or an event of a link."""
        first, *followers = self._links
        output = Output()
        if followers:
            self._fanout.take(item, output)
        else:
            (output.for_first if isinstance(item, link.LinkAction) else output.events).append(item)

        for action in output.for_first:
            first.perform(action)
        for action in output.for_others:
            for follower, pipe in zip(followers, self._pipes_to_followers, strict=True):
                pipe.carry(follower.perform, action)
        for event in output.events:
            self._worker.loop.on_link_events([event])

    def _report(self, rank, event):
        if rank == 0:
            self._worker.clock.after(0, self._worker.do, self.take, event)
        elif not isinstance(event, link.PeerLost):  # Only the connection between first ranks counts.
            self._pipes_to_first[rank].carry(self.take, event)


class Network:
    def __init__(self, clock, loss_rate):
        self.clock, self.loss_rate = clock, loss_rate
        self.workers, self.links, self.cut = {}, {}, set()
        self.next_delays = {}
        """By the addresses of two workers, how late the next message between them is. None loses it."""
        self._rank_links = {}
        self.packed_messages = self.direct_reads = 0

    def join(self, worker):
        self.workers[worker.address] = worker
        if not worker.memories:
            return
        self._rank_links[worker] = RankLinks(self, worker)
        if self.clock.random.random() < SHARE_THAT_CANNOT_PACK:
            info = worker.engine.info
            lacking = {Capability.PACKED_TRANSFER}
            if (info.kv_cache_dtype, info.transfer_dtype) == Precision():
                lacking.add(Capability.NARROW_TRANSFER)
            if worker.shape.layout.sharding.is_plain:
                lacking.add(Capability.SHARDED_TRANSFER)
            capabilities = tuple(each for each in info.capabilities if each not in lacking)
            worker.engine.info = info.model_copy(update={"capabilities": capabilities})

    def on_death(self, addresses):
        for address, each in product(addresses, self.links.values()):
            if self.clock.random.random() < 0.7:  # a host that loses power says nothing
                each.turn_after(self.clock.latency(), each.disconnect, address, "it died")

    def break_connection(self, one, other):
        """That between two workers' first ranks. Each notices in its own time."""
        for own, peer in ((one.address, other.address), (other.address, one.address)):
            end = self.links[own]
            end.turn_after(self.clock.latency(), end.disconnect, peer, "the connection broke")

    def gets_through(self, sender, receiver):
        return not {sender, receiver} & self.cut and self.clock.random.random() >= self.loss_rate

    def perform(self, worker, action):
        if worker.memories:
            self._rank_links[worker].take(action)
        elif isinstance(action, link.SendMessage):
            self.carry(worker.address, action)
        else:
            self._pretend(worker, action)

    def carry(self, sender, action):
        """Take a message from one first rank to another."""
        peer, transfer_id = action.route
        event = link.MessageReceived(Route(sender, transfer_id), action.message)
        delay = self.next_delays.pop(frozenset([sender, peer]), 0)
        if delay is not None and self.gets_through(sender, peer):
            self.clock.after(delay + self.clock.latency(), self.workers[peer].tell, event)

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
