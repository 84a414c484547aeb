"""Capabilities between workers and routers of different releases."""

from transom.proto.capabilities import Capability
from transom.proto.codec import decode, encode
from transom.proto.workers import WorkerInfo, both_can, pairing_fault
from transom.services.router.fleet.members import Fleet


def worker(role, *capabilities):
    fields = {"address": b"", "max_model_len": 9, "transfer_all_blocks": False, "model": {}, "transport": {}}
    return decode(encode(WorkerInfo(role=role, capabilities=capabilities, **fields)), WorkerInfo)


def test_a_worker_that_lists_nothing_can_do_what_its_role_always_could():
    assert [each for each in Capability if worker("context").can(each)] == ["prefill", "paged-transfer"]
    assert [each for each in Capability if worker("generation").can(each)] == ["generate", "paged-transfer"]
    assert pairing_fault(worker("generation", "generate", "paged-transfer"), worker("context")) is None


def test_capabilities_of_a_later_release_are_ignored():
    later = worker("context", "prefill", "paged-transfer", "telepathy")
    assert pairing_fault(worker("generation"), later) is None


def test_a_form_of_transfer_is_used_only_if_both_peers_list_it():
    generation, context = worker("generation"), worker("context", "prefill", "telepathy")
    assert not both_can(generation, context, Capability.PAGED_TRANSFER)
    assert not both_can(context, generation, Capability.PAGED_TRANSFER)
    assert "no form of KV transfer in common" in pairing_fault(generation, context)


def test_the_router_takes_a_worker_for_any_role_that_it_is_capable_of():
    fleet = Fleet({})
    fleet.set_members("context", {"both": "both", "plain": "plain", "later": "later"})
    fleet.on_info(fleet.contexts[0], worker("generation", "generate", "prefill", "paged-transfer"), 0)
    fleet.on_info(fleet.contexts[1], worker("generation", "generate", "paged-transfer"), 0)
    fleet.on_info(fleet.contexts[2], worker("context", "telepathy"), 0)
    assert [member.problem for member in fleet.contexts] == [
        None,
        "refused: its role is generation, not context",
        "refused: its capabilities do not include prefill",
    ]
