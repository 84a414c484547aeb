"""A worker is killed and started again, while its peer lives on with whatever UCX has mapped of it."""

import psutil
import torch

from gpu_check.setting import remark, row
from support.checkpoints import build_checkpoint, random_prompt
from support.fleet import kill, wait_until_whole
from support.reference import assert_right
from support.servers import served
from support.waiting import eventually

GIB = 1 << 30


def check_restart(setting):
    """The context worker is the one to kill, since the receiver reads, and so maps the sender's memory."""
    model = build_checkpoint("gemma2", setting.folder / "restart")
    pool_bytes = setting.pick(4 * GIB, 1 << 20)
    options = [f"--device={setting.pick('auto', 'cpu')}", f"--kv-cache-size={pool_bytes}"]
    # The torch backend compiles nothing, so both starts are quick.
    with served(model, *options, "--backend=torch", "--dtype=float32") as service:
        assert_prefilled_remotely(model, service, random_prompt(200, seed=1))
        before = memory_in_use(setting, service)
        [[transport]] = (worker["transports"] for worker in service.workers() if worker["role"] == "generation")

        context_url = service.worker_url("context")
        kill(service, context_url)
        wait_until_whole(service)
        assert_prefilled_remotely(model, service, random_prompt(200, seed=2))
        # The dead worker's staging buffers may stay mapped, but they are far smaller than this.
        allowed = setting.pick(pool_bytes // 4, before // 10)
        eventually(lambda: memory_in_use(setting, service) - before < allowed, "the dead worker's memory is back")
        after = memory_in_use(setting, service)
        service.assert_clean()
    measure = f"Memory in use after a worker's restart, with KV over {transport}, against before"
    rows = [row(measure, after / GIB, before / GIB, "GiB", "about 1")]
    return rows if transport == "cuda_ipc" else [*rows, remark("No GPU memory was mapped, so that proves little")]


def assert_prefilled_remotely(model, service, prompt):
    def received_bytes():
        return next(worker["transferred_bytes"] for worker in service.workers() if worker["role"] == "generation")

    before = received_bytes()
    assert_right(model, prompt, service.answer(prompt))
    assert not service.failures(), "the remote prefill failed"
    eventually(lambda: received_bytes() > before, "the generation worker has received KV")


def memory_in_use(setting, service):
    """In bytes: on the workers' GPUs, or without any, in the service's processes."""
    if setting.is_small:
        return sum(child.memory_info().rss for child in psutil.Process(service.process.pid).children())
    gpus = map(torch.cuda.mem_get_info, range(min(2, torch.cuda.device_count())))
    return sum(total - free for free, total in gpus)
