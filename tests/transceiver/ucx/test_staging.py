"""How staging buffers are shared among peers."""

import numpy as np

from transom.transceiver.ucx.staging import StagingBuffers


def test_a_frozen_peer_leaves_staging_buffers_for_the_others():
    staging = StagingBuffers(np.zeros((4, 8), np.uint8))
    releases = {b"frozen": [], b"live": []}
    failures = []
    for peer, count in ((b"frozen", 9), (b"live", 3)):
        for _ in range(count):
            staging.ask(peer, lambda _, release, peer=peer: releases[peer].append(release), failures.append)
    for served in (1, 2, 3):
        assert staging.hand_out()
        assert (len(releases[b"frozen"]), len(releases[b"live"])) == (2, served)
        releases[b"live"][-1]()
    staging.abandon(b"frozen", "silent")
    assert failures == ["silent"] * 7
    assert not staging.hand_out()
