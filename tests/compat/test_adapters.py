"""A release that knows no adapters would skip a request's digest, and answer with the base. It must never see one."""

import pytest

from compat.fleets import complete
from compat.scraping import total
from support.adapters import assert_right_with, write_adapter
from support.checkpoints import random_prompt
from support.reference import Answer


@pytest.fixture(scope="module")
def adapter(release, tmp_path_factory):
    return write_adapter(release / "checkpoint", tmp_path_factory.mktemp("adapter"))


def load(router, adapter):
    return router.post("/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": str(adapter)})


def test_no_adapter_is_loaded_for_old_generation_workers(old_servers, new_servers, adapter):
    router = new_servers.router(new_servers.worker("context"), old_servers.worker("generation"))
    refusal = load(router, adapter)
    assert refusal.status_code == 400
    assert "release is too old" in refusal.text


def test_an_old_context_worker_prefills_only_for_the_base(release, old_servers, new_servers, adapter):
    context, generation = old_servers.worker("context"), new_servers.worker("generation")
    router = new_servers.router(context, generation)
    load(router, adapter).raise_for_status()
    try:
        prompt = random_prompt(21, "adapter")
        before = [total(generation, name) for name in ("kv_transfer_bytes_total", "remote_prefill_failures_total")]
        [choice] = complete(router, prompt, model="a")["choices"]
        answer = Answer(choice["token_ids"], choice["logprobs"]["token_logprobs"])
        assert_right_with(release / "checkpoint", adapter, prompt, answer)
        assert [
            total(generation, name) for name in ("kv_transfer_bytes_total", "remote_prefill_failures_total")
        ] == before
        assert "cannot run adapters" in str(router.get("/cluster_info").json()["degraded"])

        complete(router, prompt)
        assert total(generation, "kv_transfer_bytes_total") > before[0]
    finally:
        router.post("/v1/unload_lora_adapter", json={"lora_name": "a"}).raise_for_status()
