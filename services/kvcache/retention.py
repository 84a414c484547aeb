"""Retention: turns the priorities that a request gives to ranges of its tokens into claims (claims.py).

A range above the default priority claims the whole prefix up to its end, since KV is of no use without what precedes
it. The publisher makes that end a resume point, and the claim then keeps the same blocks as the resume point does:

    |------ system prompt: 90 ------|------- question -------|------ reply: 10 ------|
                                  claim                resume points         an expendable claim

A claim is in one tier's share at a time. It moves down when claims that rank higher fill that share, and from the
device also when running sequences need its pages. So claimed pages count as available, and starve nobody.

    device's share --> host's share --> disk's share --> ordinary again
          ^                 |                |
          +----- a hit -----+----------------+

A worker may lack the windows or the state at a range's end, as one does that received only a prompt's live blocks. It
then claims the other blocks, which at least need not travel again. The next sequence to compute that length completes
the claim.

The resume points that a sequence makes in a range below the default become *expendable* claims when it ends. Those are
evicted before all else, and not offloaded. When a claim of either kind expires, it leaves an ordinary resume point.
"""

from transom.proto.retention import retention_at
from transom.services.kvcache.claim_tree import ClaimTree
from transom.services.kvcache.claims import Claim, Share
from transom.services.kvcache.directory import Tier
from transom.services.kvcache.lease import Lease, Wish
from transom.services.kvcache.tiers import LowerTiers

DEFAULT_SHARE = 0.5


class Retainer:
    """Follows the leases that have ranges, or that pass through a prefix which an earlier one has claimed."""

    def __init__(self, tree: ClaimTree, tiers: LowerTiers) -> None:
        self.shares = {Tier.DEVICE: tree.retained, Tier.HOST: tiers.retained_on_host, Tier.DISK: tiers.retained_on_disk}
        self.expired_claims = 0
        self.now = 0.0
        self._tree = tree

    @property
    def has_claims(self) -> bool:
        return any(share.claims for share in self.shares.values())

    def set_time(self, now: float) -> None:
        """End the claims that have expired. New ones count their duration from this time."""
        self.now = now
        for claim in self._tree.expendable.remove_expired(now):
            self._tree.make_ordinary(claim)
        for tier, share in self.shares.items():
            for claim in share.remove_expired(now):
                self.expired_claims += 1
                if tier is Tier.DEVICE:
                    self._tree.make_ordinary(claim)

    # At a lease's start

    def begin(self, lease: Lease, start: int, prompt_length: int) -> list[int]:
        """Note a new lease's wishes, and renew the claims that it hits. Returns where it needs resume points."""
        wishes = {length: Wish(length, None) for length in self._claimed_lengths(lease, start, prompt_length)}
        for length in reversed(wishes):
            self._try_renew(lease, wishes[length])

        lengths = []
        # Ranges that end in one block share a claim, and the highest priority is written last.
        for each in sorted(lease.retention, key=lambda each: each.priority):
            if each.is_expendable and each.start < prompt_length:
                # What comes before the range must not go with it.
                lengths.append(_resumable_length(lease, each.start, prompt_length))
            elif each.is_retained and each.end is not None:
                length = _resumable_length(lease, each.end, prompt_length)
                wishes[length] = Wish(length, each)
        wishes.pop(0, None)

        lease.wishes = [wishes[length] for length in sorted(wishes)]
        lease.open_wishes = lease.wishes.copy()
        lengths += [length for length in wishes if not self._is_whole_on_device(lease.keys.prefix_key(length))]
        return [length for length in lengths if length]

    def _claimed_lengths(self, lease: Lease, start: int, prompt_length: int) -> list[int]:
        """A claim at the end of a reply may be inside a block. That one counts only if the lease starts from it."""
        if not self.has_claims:
            return []
        keys = lease.keys
        block_size = keys.tokens_per_block
        block_keys = keys.block_keys(0, (prompt_length - 1) // block_size)
        lengths = {key: (position + 1) * block_size for position, key in enumerate(block_keys)}
        if start <= keys.keyed_tokens:
            lengths[keys.prefix_key(start)] = start
        return sorted(lengths[key] for share in self.shares.values() for key in share.claims.keys() & lengths.keys())

    def _is_whole_on_device(self, key: bytes) -> bool:
        claim = self._tree.retained.claims.get(key)
        return claim is not None and claim.resumes_from is not None

    # While it runs

    def settle(self, lease: Lease) -> None:
        """Make the claims whose resume points the lease has published by now, or never will."""
        awaited = [*lease.snapshot_lengths, *(snapshot.length for snapshot in lease.unpublished_snapshots)]
        while lease.open_wishes:
            wish = lease.open_wishes[0]
            if wish.length > lease.publishable or wish.length in awaited:
                return
            del lease.open_wishes[0]
            self._claim(lease, wish)

    def _claim(self, lease: Lease, wish: Wish) -> None:
        """Claim a prefix on the device, unless the claim that it has is as good."""
        key = lease.keys.prefix_key(wish.length)
        share, earlier = self._find(key)
        terms = wish.terms or earlier
        if terms is None:
            return
        has_windows = self._tree.has_windows(key, wish.length)
        was_whole = earlier is not None and earlier.resumes_from is not None
        is_as_good = was_whole and (share is self._tree.retained or not has_windows)
        claim = None if is_as_good else self._tree.new_claim(key, wish.length, terms, self.now)
        if claim is None:
            self._try_renew(lease, wish)
            return
        if share is not None and earlier is not None:
            share.remove(earlier)
            if share is self._tree.retained:
                self._tree.let_go(earlier)
        self._tree.retain(claim)

    def _try_renew(self, lease: Lease, wish: Wish) -> bool:
        share, claim = self._find(lease.keys.prefix_key(wish.length))
        if share is None or claim is None:
            return False
        terms = wish.terms or claim
        share.renew(claim, terms.priority, terms.seconds, self.now)
        return True

    def _find(self, key: bytes) -> tuple[Share, Claim] | tuple[None, None]:
        for share in self.shares.values():
            if key in share.claims:
                return share, share.claims[key]
        return None, None

    # At its end

    def finish(self, lease: Lease, last_resume_point: int) -> None:
        """Durations count from here. `last_resume_point` is the greatest length at which the lease has left one."""
        reply = lease.retention[-1] if lease.retention else None
        if reply is not None and reply.end is None and reply.is_retained and last_resume_point > reply.start:
            self._claim(lease, Wish(last_resume_point, reply))
        # What is renewed last is displaced last, so this goes from the tail to the head.
        for wish in reversed(lease.wishes):
            if wish.length > lease.publishable:
                continue
            if wish in lease.open_wishes or not self._try_renew(lease, wish):
                self._claim(lease, wish)

        for length, node in sorted(lease.new_resume_points.items(), reverse=True):
            terms = retention_at(lease.retention, length)
            if terms is not None and terms.is_expendable:
                self._tree.make_expendable(node, terms, self.now)


def _resumable_length(lease: Lease, tokens: int, prompt_length: int) -> int:
    """The last end of a block from which any prompt can resume that has these first `tokens`, this one included."""
    block_size = lease.keys.tokens_per_block
    length = max(0, min(tokens - lease.keys.looks_ahead, prompt_length - 1))
    while True:
        rounded = lease.indivisible.round_down(length - length % block_size)
        if rounded == length:
            return length
        length = rounded
