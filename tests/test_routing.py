from transom.proto.workers import WorkerInfo
from transom.services.router.routing import Fleet

CONFIG = {"vocab_size": "300"}


def info(role, max_model_len=100, segment="1M", **model):
    return WorkerInfo(
        role=role,
        address=b"",
        max_model_len=max_model_len,
        transfer_all_blocks=False,
        model=CONFIG | model,
        transport={"UCX_TCP_TX_SEG_SIZE": segment},
    )


def fleet_of(contexts, generations):
    fleet = Fleet(CONFIG, [f"c{i}" for i in range(len(contexts))], [f"g{i}" for i in range(len(generations))])
    for member, each in zip(fleet.members, contexts + generations, strict=True):
        fleet.on_info(member, each)
    return fleet


def test_requests_take_turns_and_avoid_load_and_small_workers():
    fleet = fleet_of([], [info("generation"), info("generation"), info("generation", max_model_len=10)])
    assert [fleet.pick_generation(50).url for _ in range(4)] == ["g0", "g1", "g0", "g1"]
    fleet.generations[0].load = 1
    assert [fleet.pick_generation(50).url for _ in range(2)] == ["g1", "g1"]
    assert fleet.pick_generation(101) is None


def test_a_worker_that_does_not_match_is_refused_with_both_values():
    contexts = [info("context", segment="8K"), info("generation"), info("context")]
    fleet = fleet_of(contexts, [info("generation"), info("generation", vocab_size="9")])
    assert [member.problem for member in fleet.members] == [
        "refused: its UCX_TCP_TX_SEG_SIZE is 8K, not 1M",
        "refused: its role is generation, not context",
        None,
        None,
        "refused: its vocab_size is 9, not 300",
    ]
    assert fleet.pick_context(info("generation")).url == "c2"
