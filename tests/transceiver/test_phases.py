"""The two state machines alone, through the exchanges that the transceiver's docstring draws."""

import pytest

from support.spans import whole_pages
from transom.proto.transfer import Aborted, Cancel, Commit, RequestInfo
from transom.transceiver import incoming, link, outgoing

ROUTE = link.Route(b"peer", 1)
PAGES = tuple(whole_pages([10 + number], 64, number) for number in range(3))
REQUEST = RequestInfo(tokens=b"", scope=b"", tokens_per_block=4, page_bytes=64, windows={})


@pytest.fixture
def receiver():
    transfer = incoming.IncomingTransfer(ROUTE, PAGES, timeout_seconds=60, now=0)
    assert transfer.start(REQUEST) == [link.ExpectPages(ROUTE, PAGES), said(REQUEST)]
    return transfer


@pytest.fixture
def sender():
    return outgoing.OutgoingTransfer(ROUTE, len(PAGES), message_bytes=0, timeout_seconds=60, now=0)


def said(message):
    return link.SendMessage(ROUTE, message)


def heard(message):
    return link.MessageReceived(ROUTE, message)


def ended(*numbers, error=None):
    return link.PagesEnded(ROUTE, numbers, error)


def test_the_sender_commits_when_its_last_send_has_ended(sender):
    sender.send(PAGES[:1], now=1)
    assert sender.on_event(ended(0), now=2) == []
    sender.send(PAGES[1:], now=5)
    assert sender.on_event(ended(2), now=6) == []
    assert not sender.closed
    assert sender.on_event(ended(1), now=7) == [said(Commit())]
    assert (sender.committed, sender.closed, sender.sending_seconds) == (True, True, 3)


def test_a_cancelled_sender_names_the_posted_pages_and_closes_when_they_have_ended(sender):
    sender.send(PAGES[:1], now=1)
    assert sender.on_event(heard(Cancel()), now=2) == [said(Aborted(posted=(0,), reason="the receiver cancelled"))]
    assert not sender.closed
    assert sender.on_event(ended(0), now=3) == []
    assert (sender.committed, sender.closed) == (False, True)


def test_a_sender_whose_last_send_fails_does_not_commit(sender):
    sender.send(PAGES, now=1)
    aborted = Aborted(posted=(0, 1, 2), reason="a send failed: broken")
    assert sender.on_event(ended(0, 1, 2, error="broken"), now=2) == [said(aborted)]
    assert (sender.committed, sender.closed) == (False, True)


@pytest.mark.parametrize("events", [(ended(0, 1, 2), heard(Commit())), (heard(Commit()), ended(0, 1, 2))])
def test_the_receiver_needs_both_the_commit_and_every_page_in_either_order(receiver, events):
    assert receiver.on_event(events[0], now=1) == []
    assert not receiver.succeeded
    assert receiver.on_event(events[1], now=2) == [link.StopExpecting(ROUTE)]
    assert (receiver.succeeded, receiver.closed) == (True, False)
    receiver.on_event(link.Drained(ROUTE), now=3)
    assert (receiver.succeeded, receiver.closed) == (True, True)


def test_a_receiver_that_cancels_waits_for_the_posted_pages_and_then_for_the_link(receiver):
    assert receiver.cancel("the request ended") == [said(Cancel())]
    assert receiver.on_event(heard(Aborted(posted=(0,), reason="the receiver cancelled")), now=1) == []
    assert receiver.on_event(ended(0), now=2) == [link.StopExpecting(ROUTE)]
    assert not receiver.closed
    receiver.on_event(link.Drained(ROUTE), now=3)
    assert (receiver.succeeded, receiver.closed, receiver.error) == (False, True, "the request ended")
