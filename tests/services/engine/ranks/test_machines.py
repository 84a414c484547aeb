"""A worker's processes, which are real. Its machines are commands that meet on loopback."""

import fcntl
import ipaddress
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import psutil
import pytest

from support.checkpoints import edited_copy, random_prompt
from support.direct_requests import generate
from support.fleet import frozen, wait_until_whole
from support.reference import assert_right
from support.servers import TINY, Forked, active_blocks, free_port, has_ended, run_transom, served
from support.waiting import eventually

TENSOR_2 = "--tensor-parallel-size=2"
TWO_BY_TWO = [TENSOR_2, "--data-parallel-size=2"]
STEP_TIMEOUT = 2


class Worker:
    """A generation worker, whose machines a test starts together or one by one."""

    def __init__(self, stack, model):
        self.model = model
        self.machines = []
        self._stack = stack
        self._master_port = free_port()

    def start_machine(self, number, *options, model=None, nnodes=2):
        place = [f"--nnodes={nnodes}", f"--node-rank={number}", f"--master-port={self._master_port}"]
        arguments = [model or self.model, "--port=0", *TINY, "--backend=torch", *place, *options]
        self.machines.append(self._stack.enter_context(Forked("generation", *arguments)))
        return self.machines[-1]

    def start(self, nnodes, *options):
        for number in range(nnodes):
            self.start_machine(number, *options, nnodes=nnodes)
        self.wait_until_ready(self.machines[0])

    def wait_until_ready(self, first_machine):
        self.url = first_machine.wait_for(r"ready at (\S+)")[1]
        heads = [psutil.Process(machine.pid) for machine in self.machines if machine.poll() is None]
        self.processes = [process for head in heads for process in (head, *head.children())]
        self.ranks = [process for process in self.processes if "transom sentry" not in " ".join(process.cmdline())]

    def assert_right(self, url=None):
        prompt = random_prompt(30)
        assert_right(self.model, prompt, generate(SimpleNamespace(url=url or self.url), None, prompt)[0])

    def wait_until_ended(self):
        eventually(lambda: all(map(has_ended, self.processes)), "every process has ended")
        return [machine.wait() for machine in self.machines]


@pytest.fixture
def worker(tiny):
    with ExitStack() as stack:
        worker = Worker(stack, tiny("gemma3"))
        yield worker
        assert not any("Traceback" in machine.output for machine in worker.machines)


def listening(process):
    return [each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN]


def test_machines_with_copies_of_the_model_serve_from_one_command_and_end_together(worker, tmp_path):
    options = [TENSOR_2, f"--port={free_port()}", "--cluster-token=secret"]
    second = worker.start_machine(1, *options, model=shutil.copytree(worker.model, tmp_path / "copy"))
    second.wait_for(r"waiting for machine 0 at 127.0.0.1 port \d+ \(Connection refused\)")
    first = worker.start_machine(0, *options)
    worker.wait_until_ready(first)
    assert "this machine answers no probes" in second.output
    assert httpx.get(f"{worker.url}/health").status_code == 200
    addresses = [address for process in worker.processes for address in listening(process)]
    assert all(ipaddress.ip_address(address.ip).is_loopback for address in addresses)

    second.kill()
    assert worker.wait_until_ended()[1] == 1
    assert "rank 1 on machine 1 has ended, so this worker exits" in first.output


@pytest.mark.wide
def test_waiting_machines_say_for_whom_and_outlast_callers_that_do_not_belong(worker):
    def start(number, token="secret"):
        options = ["--pipeline-parallel-size=3", f"--cluster-token={token}", "--headless"]
        return worker.start_machine(number, *options[: 3 if number else 2], nnodes=3)

    first = start(0)
    first.wait_for("waiting for machines 1, 2 to call")
    stranger = start(1, token="another")
    assert stranger.wait() == 1
    assert "Error: the machine at 127.0.0.1 has another --cluster-token" in stranger.output
    first.wait_for("refused a call from 127.0.0.1: it does not have this machine's --cluster-token")

    leaver = start(2)
    leaver.wait_for("waiting for machine 1 to call")
    leaver.kill()
    first.wait_for(r"(?s)waiting for machine 1 .*waiting for machines 1, 2")
    twin = start(1)
    twin.wait_for("waiting for machine 2 to call")
    start(1)
    assert twin.wait() == 1
    assert "both have --node-rank 1" in twin.output
    start(2)
    worker.wait_until_ready(first)


REFUSALS = {
    "option": "machine 1 differs from machine 0: its --tokens-per-block is 8, not 4",
    "window": r"machine 1 differs from machine 0: its model's \S*window\S* is .*5.*, not",
    "other config": "machine 1 differs from machine 0: its digest of config.json is",
    "weights": "on machine 1: the weights differ from machine 0's: their fingerprint is [0-9a-f]{32}, not",
}


@pytest.mark.parametrize("difference", REFUSALS)
def test_machines_that_differ_are_refused_by_name_on_both(worker, tiny, tmp_path, difference):
    models = {
        "option": lambda: worker.model,
        "window": lambda: edited_copy(worker.model, tmp_path / "model", sliding_window=5),
        "other config": lambda: edited_copy(worker.model, tmp_path / "model", eos_token_id=7),
        "weights": lambda: tiny("gemma3", seed=1),
    }
    options = ["--tokens-per-block=8"] if difference == "option" else []
    worker.start_machine(0, TENSOR_2)
    worker.start_machine(1, TENSOR_2, *options, model=models[difference]())
    for machine in worker.machines:
        assert machine.wait() == 1
        assert len(re.findall(f"Error: {REFUSALS[difference]}", machine.output)) == 1
        assert "ready at" not in machine.output


@pytest.mark.wide
def test_one_machines_error_is_told_on_all(worker, tmp_path):
    broken = shutil.copytree(worker.model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    worker.start_machine(0, *TWO_BY_TWO)
    worker.start_machine(1, *TWO_BY_TWO, model=broken)
    for machine in worker.machines:
        assert machine.wait() == 1
        assert machine.output.count(f"Error: on machine 1: {broken} has no model.safetensors") == 1


def test_machines_do_not_meet_beyond_loopback_without_a_token(worker):
    machine = worker.start_machine(0, TENSOR_2, "--master-addr=0.0.0.0")
    assert machine.wait() == 1
    assert "with --master-addr 0.0.0.0 anyone on the network could run code in this worker" in machine.output


@pytest.mark.wide
@pytest.mark.parametrize(
    ("layout", "rank"),
    [(TWO_BY_TWO, 0), ([TENSOR_2], 1)],
    ids=["the first", "a follower, alone on its machine"],
)
def test_a_rank_that_freezes_while_idle_ends_every_process(worker, layout, rank):
    worker.start(2, *layout, f"--step-timeout={STEP_TIMEOUT}")
    worker.ranks[rank].suspend()
    assert 0 not in worker.wait_until_ended()
    for machine in worker.machines:
        assert re.search(rf"rank {rank} on machine \d has been silent for 1.4 s", machine.output)


@pytest.mark.wide
def test_a_slow_load_is_no_freeze_even_if_it_holds_up_a_whole_process(worker, tmp_path):
    slow = shutil.copytree(worker.model, tmp_path / "model")
    options = [TENSOR_2, f"--step-timeout={STEP_TIMEOUT}"]
    with (slow / "model.safetensors").open("rb+") as weights:
        # While this lease is held nobody else can open the file. Attempts are signalled, by default fatally.
        fcntl.fcntl(weights, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(weights, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        first, second = worker.start_machine(0, *options), worker.start_machine(1, *options, model=slow)
        eventually(lambda: fcntl.fcntl(weights, fcntl.F_GETLEASE) != fcntl.F_WRLCK, "it tries to open the weights")
        with frozen(psutil.Process(second.pid)):
            time.sleep(STEP_TIMEOUT)
    worker.wait_until_ready(first)
    worker.assert_right()


@pytest.mark.wide
def test_a_pause_of_the_whole_worker_is_no_freeze_and_another_replicas_death_is_its_end(worker):
    worker.start(1, *TWO_BY_TWO, f"--step-timeout={STEP_TIMEOUT}")
    addresses = [address for process in worker.processes for address in listening(process)]
    assert all(ipaddress.ip_address(address.ip).is_loopback for address in addresses)
    with frozen(*worker.processes):
        time.sleep(STEP_TIMEOUT)
    worker.assert_right()

    worker.ranks[3].kill()
    assert worker.wait_until_ended() == [1]
    assert re.search(r"rank 3 has ended, .* was killed by signal 9", worker.machines[0].output)


@pytest.mark.wide
def test_sigterm_drains_all_replicas_and_none_leaves_while_another_needs_its_experts(worker, tiny):
    worker.model = tiny("gpt-oss")
    port = free_port()
    worker.start(2, *TWO_BY_TWO, "--enable-expert-parallel", f"--port={port}")
    other_url = worker.machines[0].wait_for(r"the other replicas serve at (\S+)")[1]
    with ThreadPoolExecutor(1) as threads:
        with frozen(worker.ranks[3]):
            checked = threads.submit(worker.assert_right, other_url)
            eventually(lambda: active_blocks(other_url), "the second replica is in a step")
            worker.machines[1].terminate()
            worker.machines[0].wait_for("draining")
            # As when Kubernetes deletes all of a worker's pods. It must not count as a second SIGTERM.
            worker.machines[0].terminate()
            eventually(lambda: port not in [each.port for each in listening(worker.ranks[0])], "replica 0 has drained")
            time.sleep(0.5)
            assert not any(map(has_ended, worker.processes))
        checked.result()
    assert worker.wait_until_ended() == [0, 0]


@pytest.mark.wide
def test_another_machine_answers_probes_and_sends_other_callers_to_the_first(worker):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    first, second = worker.start_machine(0, TENSOR_2), worker.start_machine(1, TENSOR_2, f"--port={port}")
    worker.wait_until_ready(first)
    worker.assert_right()
    assert [httpx.get(url + path).status_code for path in ("/live", "/health", "/info")] == [200, 200, 503]
    assert b"this is machine 1 of a worker" in httpx.get(f"{url}/info").content
    second.terminate()
    assert worker.wait_until_ended() == [0, 0]


@pytest.mark.wide
def test_doctor_reaches_a_replica_on_another_machine_of_a_worker_that_it_knows_by_name(worker):
    worker.start(2, "--data-parallel-size=2")
    report = run_transom("doctor", f"--generation-url={worker.url.replace('127.0.0.1', 'localhost')}")
    assert report.returncode == 0, report.stdout
    assert "has 2 replicas" in report.stdout


@pytest.mark.wide
def test_serve_gives_each_role_its_layout_and_replaces_a_worker_whose_rank_froze(tiny, tmp_path):
    model = tiny("gemma3")
    config = tmp_path / "transom.yaml"
    config.write_text("context:\n  pipeline-parallel-size: 3\ngeneration:\n  data-parallel-size: 2\n")
    with served(model, *TINY, "--backend=torch", f"--config={config}", "--step-timeout=4") as service:
        ranks = {role: service.children[role].children() for role in ("context", "generation")}
        assert [len(each) for each in ranks.values()] == [2, 1]
        service.children["generation"].suspend()
        service.process.wait_for(r"(?s)rank 0 has been silent.*restarting it.*ready at")
        assert all(map(has_ended, ranks["generation"]))
        wait_until_whole(service)
        prompt = random_prompt(50)
        assert_right(model, prompt, service.answer(prompt))
        assert service.failures() == 0


def test_serve_refuses_several_machines(worker):
    with Forked("serve", worker.model, "--port=0", TENSOR_2, "--nnodes=2") as process:
        assert process.wait() == 2
        assert "serve runs on one machine" in process.output
