from transom.services.kvstore import share
from transom.services.kvstore.share import RetentionShare


def test_an_entry_takes_room_once_and_until_its_longest_retention_ends():
    retained = RetentionShare(100)
    assert retained.admit(b"a", 60, seconds=10, now=0) and retained.admit(b"b", 40, seconds=20, now=0)
    assert not retained.admit(b"c", 1, seconds=10, now=5)
    assert retained.admit(b"a", 60, seconds=25, now=5) and retained.admit(b"a", 60, seconds=1, now=6)
    assert [retained.size_at(now) for now in (19, 20)] == [100, 60]
    assert not retained.admit(b"c", 41, seconds=10, now=29)
    assert retained.admit(b"c", 100, seconds=10, now=30)


def test_small_entries_are_bounded_by_their_number(monkeypatch):
    monkeypatch.setattr(share, "MOST_ENTRIES", 2)
    retained = RetentionShare(100)
    assert [retained.admit(key, 1, seconds=1, now=0) for key in (b"a", b"b", b"c", b"a")] == [True, True, False, True]
