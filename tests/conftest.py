import os
from functools import cache

import pytest
from hypothesis import settings

os.environ["UCX_NET_DEVICES"] = "lo"
# The same results on every machine. `make gpu-check` is for GPUs.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TRITON_INTERPRET"] = "1"
pytest.register_assert_rewrite("support")
settings.register_profile("transom", deadline=None, derandomize=True)
settings.load_profile("transom")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny checkpoint, by its name in support.checkpoints."""
    from support.checkpoints import build_checkpoint

    return cache(lambda name, seed=0, **fields: build_checkpoint(name, tmp_path_factory.mktemp(name), seed, **fields))


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    """The folder of a tiny checkpoint that takes images: "gemma3" or "smolvlm"."""
    from support.vision_checkpoints import build_vision_checkpoint

    return cache(lambda name: build_vision_checkpoint(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def drafter_case(tiny, tmp_path_factory):
    """A tiny target with a drafter, by the target's name and the method. See support.drafter_cases."""
    from support.drafter_cases import case_maker

    return case_maker(tiny, lambda: tmp_path_factory.mktemp("drafting"))


@pytest.fixture(scope="session")
def long_model(tiny, tmp_path_factory):
    """A tiny model whose replies can be so long that a test is sure to act before one ends."""
    from support.checkpoints import edited_copy

    return edited_copy(tiny("mistral"), tmp_path_factory.mktemp("long") / "model", max_position_embeddings=1 << 16)


@pytest.fixture(scope="session")
def service(tiny):
    """One `transom serve` on the tiny Gemma 3, for the tests that leave it as they found it."""
    from support.servers import TINY, served

    with served(tiny("gemma3"), *TINY, "--max-num-tokens=9", "--served-model-name=tiny") as running:
        yield running


@pytest.fixture
def valkey():
    """An empty valkey-server. See support.valkey."""
    from support.valkey import valkey_server

    with valkey_server() as server:
        yield server


@pytest.fixture(params=["torch", "cpu"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A router with SmolLM2's tokenizer and a template for tools, whose worker follows a script."""
    from support.checkpoints import SMOLLM
    from support.scripted import TOOLS_TEMPLATE, scripted_service

    template = tmp_path_factory.mktemp("template") / "tools.jinja"
    template.write_text(TOOLS_TEMPLATE, encoding="utf-8-sig")
    with scripted_service(SMOLLM, f"--chat-template={template}") as running:
        yield running


@pytest.fixture(scope="session")
def thinking_router():
    """Like `scripted`, with a template in Qwen3's format, an API key, and short limits on silence and on the queue."""
    from support.block_apis import KEY
    from support.checkpoints import SMOLLM
    from support.scripted import scripted_service
    from support.templates import template_file

    options = [f"--chat-template={template_file('qwen3')}", f"--api-key={KEY}", "--served-model-name=tiny"]
    limits = ["--sse-keep-alive=0.1", "--max-queued-requests=1"]
    with scripted_service(SMOLLM, *options, *limits, api_key=KEY) as running:
        yield running


@pytest.fixture
def thinker(thinking_router):
    """That router, with its worker as new."""
    worker = thinking_router.worker
    worker.script, worker.fails, worker.reused_tokens = "Hello there", False, 0
    yield thinking_router
    worker.may_answer.set()
