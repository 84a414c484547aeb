"""A worker's ranks as one link."""

from transom.proto.transfer import Cancel
from transom.transceiver import link
from transom.transceiver.fanout import Fanout, Output

ROUTE = link.Route(b"peer", 1)


def test_a_request_waits_until_all_ranks_expect_it_and_blocks_until_all_have_drained():
    fanout = Fanout(3)

    def take(*items):
        output = Output()
        for item in items:
            fanout.take(item, output)
        return output

    expect = link.ExpectPages(ROUTE, ())
    request = link.SendMessage(ROUTE, Cancel())
    assert take(expect, request, link.Expecting(ROUTE)) == Output([expect], [expect])
    assert take(link.Expecting(ROUTE)) == take(request) == Output([request])
    lost = link.PeerLost(b"peer", "gone")
    assert take(lost) == Output([], [link.Disconnect(b"peer", "gone")], [lost])
    assert take(link.Drained(ROUTE), link.Drained(ROUTE)) == Output()
    assert take(link.Drained(ROUTE)) == Output(events=[link.Drained(ROUTE)])
