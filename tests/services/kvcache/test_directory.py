"""The log of cache events."""

from transom.services.kvcache.directory import Directory, Tier


def test_a_reader_that_falls_behind_the_buffer_needs_a_snapshot():
    directory = Directory(groups=1, buffered_events=3)
    for key in b"abcde":
        directory.add(0, bytes([key]), Tier.HOST)
    assert [event.key for event in directory.events_from(2)] == [b"c", b"d", b"e"]
    assert directory.events_from(5) == []
    assert directory.events_from(1) is directory.events_from(6) is None
    assert len(directory.snapshot()) == 5
