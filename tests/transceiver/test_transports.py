"""Which of an endpoint's transports is reported."""

from transom.transceiver.ucx.transports import fastest_of


def test_only_a_transport_that_suits_the_memory_counts():
    assert [fastest_of({"tcp", "cma"}, on_gpu) for on_gpu in (False, True)] == ["cma", "tcp"]
    assert [fastest_of({"rc_mlx5", "cuda_ipc"}, on_gpu) for on_gpu in (False, True)] == ["rdma", "cuda_ipc"]
