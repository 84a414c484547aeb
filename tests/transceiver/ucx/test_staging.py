"""How large staging buffers are, and how they are shared among peers."""

import pytest

from transom.services.engine.startup.sizing import staging_for
from transom.transceiver.ucx.staging import Direction, StagingBuffers


class Borrower:
    def __init__(self, staging, peer, direction, messages):
        self.releases, self.failures = [], []
        for _ in range(messages):
            staging.ask(peer, direction, lambda _, release: self.releases.append(release), self.failures.append)
        hand_out_all(staging)


def hand_out_all(staging):
    while staging.hand_out():
        pass


@pytest.mark.parametrize(("page_mebibytes", "pages", "buffer_mebibytes"), [(1, 1000, 8), (10, 1000, 10), (1, 3, 3)])
def test_a_buffer_holds_a_packed_message_or_a_page_but_no_more_than_the_pool(page_mebibytes, pages, buffer_mebibytes):
    assert staging_for(page_mebibytes << 20, (pages * page_mebibytes) << 20).buffer_bytes == buffer_mebibytes << 20


def test_frozen_peers_leave_staging_buffers_for_the_others():
    staging = StagingBuffers(range(8))
    frozen = [Borrower(staging, peer, Direction.SEND, 9) for peer in (b"one", b"another")]
    live = Borrower(staging, b"live", Direction.SEND, 3)
    for served in (1, 2, 3):
        assert [len(each.releases) for each in (*frozen, live)] == [4, 2, served]
        live.releases[-1]()
        hand_out_all(staging)
    staging.abandon(b"one", "silent")
    assert (frozen[0].failures, frozen[1].failures) == (["silent"] * 5, [])


def test_sends_never_take_the_buffer_that_a_receive_needs():
    staging = StagingBuffers(range(8))
    senders = [Borrower(staging, bytes([peer]), Direction.SEND, 9) for peer in range(20)]
    assert sum(len(each.releases) for each in senders) == 7
    assert Borrower(staging, bytes([0]), Direction.RECEIVE, 1).releases
