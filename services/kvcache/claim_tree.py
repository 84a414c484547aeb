"""The device's side of retention. A claim keeps a prefix's blocks as a resume point does, but waits in another line:

first to be evicted                                                          last
expendable claims --> low-priority resume points --> high-priority ones --> retained claims
"""

from math import inf

from transom.proto.retention import RetentionRange
from transom.services.kvcache.arena import Arena
from transom.services.kvcache.claims import Claim, Share
from transom.services.kvcache.directory import Directory
from transom.services.kvcache.layout import Layout
from transom.services.kvcache.tiers import Entry, LowerTiers
from transom.services.kvcache.tree import Node, PrefixTree


class ClaimTree(PrefixTree):
    def __init__(
        self, layout: Layout, arena: Arena, directory: Directory, tiers: LowerTiers, retention_share: float
    ) -> None:
        super().__init__(layout, arena, directory, tiers)
        pages_per_block = [group.pages_per_block for group in layout.groups]
        self.retained = Share(int(arena.page_count * retention_share), pages_per_block)
        self.expendable = Share(inf, pages_per_block)

    def has_windows(self, key: bytes, length: int) -> bool:
        """Whether the device has all that it takes to resume after the `length` tokens that have this key."""
        last = self.nodes.get(key)
        if last is None:
            return False
        windows = self._needed_blocks(last, length, self._windowed_groups)
        return all(member.window_ref_counts[group] for group, member in windows)

    def new_claim(self, key: bytes, length: int, terms: RetentionRange | Claim, now: float) -> Claim | None:
        """Take references to a prefix, and to its windows if they are here. None if there is nothing to keep.

        The caller must pass the claim on, to `retain` or to a share.
        """
        last = self.nodes.get(key)
        has_windows = self.has_windows(key, length)
        if last is None or not (has_windows or self._full_groups):
            return None

        last.ref_count += 1
        first_positions = [0 if spec.keeps_all else last.position + 1 for spec in self._specs]
        if has_windows:
            for group, member in self._needed_blocks(last, length, self._windowed_groups):
                member.window_ref_counts[group] += 1
                first_positions[group] = member.position
        resumes_from = length if has_windows else None
        return Claim(
            _keys_up_to(last), first_positions, resumes_from, terms.priority, terms.seconds, now + terms.seconds
        )

    def retain(self, claim: Claim) -> None:
        """Put a new claim in the device's share, and pass on to the lower tiers whatever then does not fit."""
        displaced = self.retained.admit(claim)
        for each in [claim] if displaced is None else displaced:
            self._pass_down(each)

    def make_expendable(self, node: Node, terms: RetentionRange, now: float) -> None:
        """Replace a high-priority resume point, if the node still is one, with a claim that is evicted first."""
        if node not in self.high_priority:
            return
        assert node.resumes_from is not None
        claim = self.new_claim(node.key, node.resumes_from, terms, now)
        assert claim is not None
        self._drop_resume_point(node)
        earlier = self.expendable.claims.get(node.key)
        if earlier is not None:
            self.expendable.remove(earlier)
            self.let_go(earlier)
        displaced = self.expendable.admit(claim)
        for each in [claim] if displaced is None else displaced:
            self.let_go(each)

    def make_ordinary(self, claim: Claim) -> None:
        """Replace a claim that has left its share on the device with a resume point."""
        if claim.resumes_from is not None:
            self.add_resume_point(self.nodes[claim.key], claim.resumes_from, tables=())
        self.let_go(claim)

    def let_go(self, claim: Claim) -> None:
        """Drop the references of a claim that has left its share on the device."""
        last = self.nodes[claim.key]
        if claim.resumes_from is not None:
            self._drop_window_refs(last, claim.resumes_from)
        self.release(last)

    def _pass_down(self, claim: Claim) -> None:
        pages_of = self._arena.pages_of
        self._tiers.retain(claim, [(Entry(*block), pages_of[self.block_of(*block)]) for block in claim.blocks()])
        self.make_ordinary(claim)

    # Eviction

    def try_evict_unretained(self, pages: int) -> bool:
        """As `evict_until_free`, but leave the retained claims alone. Returns whether that was enough."""
        while len(self._arena.free_pages) < pages:
            if not (self.expendable.claims or self.low_priority or self.high_priority):
                return False
            self.evict_one()
        return True

    def clear(self) -> None:
        """Drop all resume points and claims, and offload none."""
        for claim in self.expendable.remove_all() + self.retained.remove_all():
            self.let_go(claim)
        for node in [*self.low_priority, *self.high_priority]:
            self._drop_resume_point(node)

    def evict_one(self) -> None:
        """Drop the resume point or claim that is next in line. That frees no page if others need all of its blocks."""
        if self.expendable.claims:
            claim = self.expendable.first_to_go()
            self.expendable.remove(claim)
            self.let_go(claim)
        elif self.low_priority or self.high_priority:
            super().evict_one()
        else:
            claim = self.retained.first_to_go()
            self.retained.remove(claim)
            self._pass_down(claim)


def _keys_up_to(last: Node) -> list[bytes]:
    keys = []
    node: Node | None = last
    while node is not None:
        keys.append(node.key)
        node = node.parent
    return keys[::-1]
