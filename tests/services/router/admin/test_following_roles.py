"""A member's role is what its worker says, once that worker has changed its role."""

from transom.proto.workers import WorkerInfo, WorkerStatus
from transom.services.router.api_servers.replication import MirroredFleet, PublishedFleet
from transom.services.router.fleet.counts import Counts
from transom.services.router.fleet.members import CachePage, Fleet

BOTH = ("prefill", "generate", "paged-transfer", "role-change")


def info(role, capabilities=BOTH, **status):
    fields = {"address": b"", "max_model_len": 9, "transfer_all_blocks": False, "model": {}, "transport": {}}
    return WorkerInfo(role=role, capabilities=capabilities, status=WorkerStatus(**{"run": "1"} | status), **fields)


def states(fleet):
    return [(member.role, member.problem) for member in fleet.members]


def test_a_member_keeps_its_load_and_its_keys_in_every_process_and_through_discovery():
    mirror = MirroredFleet({}, Counts(), report=None)
    fleet = PublishedFleet({}, Counts(), mirror.apply)
    fleet.set_members("context", {"a": "a"})
    [member], [mirrored] = fleet.members, mirror.members
    fleet.on_info(member, info("context"), 0)
    fleet.on_cache_page(member, CachePage("1", 1, False, [("stored", "full", b"key")]))
    member.counts.requests.add(2)

    fleet.on_info(member, info("generation", role_changes=1), 0)
    fleet.set_members("context", {"a": "a"})
    fleet.set_members("generation", {})
    assert (fleet.contexts, fleet.generations, mirror.contexts, mirror.generations) == ([], [member], [], [mirrored])
    assert states(fleet) == states(mirror) == [("generation", None)]
    assert member.requests == 2 and member.blocks == mirrored.blocks == {"full": {b"key"}}

    fleet.begin_removal(member)
    fleet.set_members("context", {})
    assert states(mirror) == [("generation", "it is being removed")]
    fleet.finish_removal(member)
    assert not mirror.members


def test_a_wrong_flag_is_refused_but_a_restart_that_undoes_a_change_is_followed():
    fleet = Fleet({})
    fleet.set_members("generation", {"a": "a"})
    [member] = fleet.members
    refused = ("generation", "refused: its role is context, not generation")
    for answer, expected in [
        (info("context"), refused),
        (info("generation", role_changes=1), ("generation", None)),
        (info("context", run="2"), ("context", None)),
        (info("context", run="3", capabilities=()), refused),
    ]:
        fleet.on_info(member, answer, 0)
        assert states(fleet) == [expected]


def test_a_worker_under_both_flags_counts_once():
    fleet = Fleet({})
    for role in ("context", "generation"):
        fleet.set_members(role, {"a": "a"})
    for member in fleet.members:
        fleet.on_info(member, info("generation", role_changes=1), 0)
    assert states(fleet) == [("context", "refused: its role is generation, not context"), ("generation", None)]
