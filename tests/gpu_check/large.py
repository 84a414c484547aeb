"""Experts, sinks, latents and ranks on tiny checkpoints, in float32 against transformers."""

import torch

from gpu_check.setting import remark
from support.checkpoints import LARGE, build_checkpoint, random_prompt
from support.pair import Pair
from support.reference import assert_right
from support.servers import served


def check_architectures(setting):
    prompt = random_prompt(setting.pick(150, 6))
    for name in LARGE:
        model = build_checkpoint(name, setting.folder / name)
        pair = Pair(model, device=str(setting.device), backend="triton", max_batch_size=1)
        assert pair.generation.runner.graphs, "no graphs were captured"
        assert_right(model, prompt, pair.answer(prompt, max_tokens=setting.pick(8, 1)))
    return []


def check_ranks(setting):
    """Unequal block sizes use the staging buffers. With one GPU, that is all that can be checked."""
    model, prompt = build_checkpoint("gpt-oss", setting.folder / "ranks"), random_prompt(setting.pick(150, 6))
    ranks = setting.pick(min(2, torch.cuda.device_count()), 2)
    options = ["--backend=triton", "--dtype=float32", "--kv-cache-size=1MiB", "--max-batch-size=1"]
    for context, generation in setting.pick({(1, ranks), (ranks, 1)}, [(1, ranks)]):
        (config := setting.folder / "ranks.yaml").write_text(
            f"context: {{tokens-per-block: 16, tensor-parallel-size: {context}}}\n"
            f"generation: {{tokens-per-block: 8, tensor-parallel-size: {generation}}}"
        )
        with served(model, *options, f"--config={config}") as service:
            assert_right(model, prompt, service.answer(prompt, setting.pick(8, 1)))
            assert all(service.blocks_moved().values()) and not service.failures(), "prefill was not remote"
            assert "could not be captured" not in service.process.output
            (worker := service.children["context" if context > 1 else "generation"]).terminate()
            service.process.wait_for(rf"\({worker.pid}\) exited with status 0")
    return [] if ranks > 1 else [remark("Tensor parallelism was not checked, since it needs two GPUs")]
