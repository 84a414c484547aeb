"""A whole transfer between two replicas on real UCX, with a link for each rank, and ranks that have nothing to move."""

from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue

import numpy as np
import pytest
import torch

from support.marked_pools import UNTOUCHED, marked_ends
from support.waiting import PATIENCE_SECONDS
from transom.proto.transfer import NO_PAGE_BYTES, PACKED_MESSAGE_BYTES, RequestInfo
from transom.services.engine.execution.model_runner import view_of
from transom.services.engine.startup.link_converter import GroupPool, LinkConverter
from transom.services.kernels.quantization.kv_rows import decode, encode
from transom.transceiver import link
from transom.transceiver.cache_specs import EntrySpec, KvSpec, StateSpec
from transom.transceiver.fanout import Fanout, Output
from transom.transceiver.incoming import IncomingTransfer
from transom.transceiver.outgoing import OutgoingTransfer
from transom.transceiver.parts import LinkFormat
from transom.transceiver.plan import Side
from transom.transceiver.ucx import memory
from transom.transceiver.ucx.link import UcxLink
from transom.transceiver.ucx.memory import HostMemory

WINDOW, FULL = KvSpec(2, 8, window=10), KvSpec(2, 8)
ATTENTION = [WINDOW, WINDOW, None, WINDOW, FULL, WINDOW, FULL]
EVERY_KIND = [WINDOW, StateSpec(2, 2, 4, 6, 3), None, KvSpec(1, 12), EntrySpec(6, 4), WINDOW, KvSpec(1, 12)]
THREE_STAGES = (1, 16, None, 1, (0, 2, 3))  # The middle one keeps nothing.
STAGES_OF_STRIPES = (1, 8, None, 2, (0, 4))
FOUR_STRIPES = (1, 8, None, 4)
REQUEST = RequestInfo(tokens=bytes(8), scope=b"", tokens_per_block=8, page_bytes=NO_PAGE_BYTES, windows={})


class Replica:
    """It joins its ranks' links as a worker does. Their events go to `inbox`."""

    def __init__(self, pools, inbox, stack):
        self.links = []
        for rank, pool in enumerate(pools.pools):
            groups = zip(pools.layout.groups, views_of(pool, pools.layout), strict=True)
            converter = LinkConverter([GroupPool(view, None, group.narrow_formats) for group, view in groups])
            converter._compiled = Future()
            self.links.append(UcxLink(HostMemory(pool, 4, 4096), True, rank=rank, converter=converter))
            self.links[-1].start(partial(self._report, inbox, rank))
            stack.callback(self.links[-1].close)
        self.addresses = [each.address for each in self.links]
        self._fanout = Fanout(len(self.links))

    def _report(self, inbox, rank, events):
        assert not isinstance(events, Exception)
        for event in events:
            if rank == 0 or isinstance(event, link.PagesEnded | link.Expecting | link.Drained):
                inbox.put((self, event))

    def take(self, *items):
        output = Output()
        for item in items:
            self._fanout.take(item, output)
        self.links[0].perform(output.for_first)
        for follower in self.links[1:]:
            follower.perform(output.for_others)
        return output.events


def views_of(pool, layout):
    return [view_of(torch.from_numpy(pool), group, torch.float16) for group in layout.groups]


def transfer(source, target):
    """Returns the ranks on each side that had slices."""
    inbox = SimpleQueue()
    with ExitStack() as stack:
        sender, receiver = (Replica(pools, inbox, stack) for pools in (source, target))
        plan = source.plan(source, target)
        destinations = target.spans(source, target, sender.addresses)
        incoming = IncomingTransfer(link.Route(sender.addresses[0], 7), destinations, PATIENCE_SECONDS, 0)
        route = link.Route(receiver.addresses[0], 7)
        outgoing = OutgoingTransfer(route, plan.slice_count, PACKED_MESSAGE_BYTES, PATIENCE_SECONDS, 0)
        stages = range(len(source.sharding.stage_starts))
        side = Side(True, receiver.addresses)
        shipments = [source.spans_of(plan, side, plan.stretches_of_stage(stage), stage) for stage in stages]

        receiver.take(*incoming.start(REQUEST))
        while not (incoming.closed and outgoing.closed):
            replica, rank_event = inbox.get(timeout=PATIENCE_SECONDS)
            end = outgoing if replica is sender else incoming
            for event in replica.take(rank_event):
                if event == link.MessageReceived(route, REQUEST):
                    for spans in filter(None, shipments):
                        sender.take(*outgoing.send(spans, 0))
                elif event.route == end.route:
                    replica.take(*end.on_event(event, 0))
        assert incoming.succeeded and outgoing.committed
    return {span.rank for spans in shipments for span in spans}, {span.rank for span in destinations}


@pytest.fixture(params=["direct reads", "tcp"], autouse=True)
def transport(request, monkeypatch):
    monkeypatch.setenv("UCX_CMA_MEMORY_INVALIDATE", "n" if request.param == "tcp" else "y")
    monkeypatch.setattr(memory, "_SMALLEST_OFFER_BYTES", 0)


def test_ranks_that_have_nothing_to_move_hold_up_neither_side():
    source, target, expected = marked_ends(ATTENTION, 3, THREE_STAGES, FOUR_STRIPES)
    assert transfer(source, target) == ({0, 2}, {0, 1})
    assert np.array_equal(target.pools, expected)


@pytest.mark.wide
def test_a_transfer_ends_although_neither_first_rank_has_a_part_in_it():
    stages = (1, 8, None, 1, (0, 2))
    source, target, expected = marked_ends([FULL, FULL, None], 21, stages, stages)
    assert transfer(source, target) == ({1}, {1})
    assert np.array_equal(target.pools, expected)


@pytest.mark.wide
@pytest.mark.parametrize("ends", [(THREE_STAGES, STAGES_OF_STRIPES), (STAGES_OF_STRIPES, THREE_STAGES)], ids=str)
@pytest.mark.parametrize("link_dtype", [None, "int8"])
def test_every_kind_of_cache_crosses_between_stages_and_stripes(ends, link_dtype):
    source, target, expected = marked_ends(EVERY_KIND, 45, *ends)
    if link_dtype:
        for pools in (source.pools, expected):
            pools[pools != UNTOUCHED] &= 0x3F  # which makes every float16 finite
        for end in (source, target):
            narrow_the_link(end.layout, link_dtype)
        round_rows(expected, target, link_dtype)
    transfer(source, target)
    assert np.array_equal(target.pools, expected)


def narrow_the_link(layout, dtype):
    for index, group in enumerate(layout.groups):
        if group.narrow_formats:
            link_format = LinkFormat(dtype, group.narrow_formats[dtype].row_bytes)
            layout.geometries[index] = layout.geometries[index]._replace(link_format=link_format)


def round_rows(pools, end, dtype):
    """Do to each written row what the link does to it. One that is untouched is NaN."""
    for pool in pools:
        for group, table, view in zip(end.layout.groups, end.tables, views_of(pool, end.layout), strict=True):
            for page in np.ravel(list(table.values())) if group.narrow_formats else ():
                is_written = ~view[page].isnan().any(-1)
                narrow = group.narrow_formats[dtype]
                view[page][is_written] = decode(encode(view[page][is_written], narrow), narrow).half()
