"""Workers with two sets of weights behind one router."""

from contextlib import ExitStack

import pytest

from support.checkpoints import random_prompt
from support.reference import assert_right
from support.servers import ALWAYS_REMOTE, TINY, Forked, Process, Service, free_port
from support.waiting import eventually

PROMPT = random_prompt(20)
ROLES = ("context", "generation", "context", "generation")


@pytest.mark.wide
def test_one_set_of_weights_serves_at_a_time_through_a_rolling_change(tiny):
    old, new = tiny("llama"), tiny("llama", seed=1)
    ports = [free_port() for _ in ROLES]
    urls = [f"--{role}-url=http://127.0.0.1:{port}" for role, port in zip(ROLES, ports, strict=True)]
    with ExitStack() as stack:

        def start_worker(index, model):
            return stack.enter_context(Forked(ROLES[index], model, f"--port={ports[index]}", *TINY, "--backend=torch"))

        def problems():
            by_port = {int(each["url"].rpartition(":")[2]): each["problem"] for each in service.workers()}
            return [by_port[port] for port in ports]

        def assert_all_answers_are_of(model):
            # Each new connection goes to the next API server, and each request to the next worker.
            for client in [Service(service.url) for _ in range(4)]:
                assert_right(model, PROMPT, client.answer(PROMPT))

        options = ["--port=0", "--routing=round-robin", "--api-server-count=2", ALWAYS_REMOTE]
        router = stack.enter_context(Process("router", old, *options, *urls))
        start_worker(0, old)
        old_generation = start_worker(1, old)
        service = Service(router.wait_for(r"listening at (\S+)")[1])
        eventually(lambda: problems()[:2] == [None, None], "the old workers are ready")

        start_worker(2, new)
        start_worker(3, new)
        eventually(lambda: all("refused: its weights is" in str(each) for each in problems()[2:]), "both are refused")
        assert problems()[3].endswith(f"which http://127.0.0.1:{ports[1]} serves")
        assert_all_answers_are_of(old)

        old_generation.terminate()
        eventually(lambda: problems()[2:] == [None, None], "the new workers are ready")
        assert "refused: its weights is" in problems()[0]
        assert_all_answers_are_of(new)
        assert service.http.get("/health").status_code == 200
        router.wait_for("now its weights is")
