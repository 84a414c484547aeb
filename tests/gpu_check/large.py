"""Experts, sinks, latents and ranks on tiny checkpoints against transformers, and layers at their real widths."""

from functools import partial

import torch

from gpu_check.setting import remark
from support import real_widths
from support.checkpoints import LARGE, build_checkpoint, random_prompt
from support.pair import Pair
from support.reference import assert_right
from support.servers import served
from transom.services.kernels.torch.backend import TorchBackend
from transom.services.kernels.triton.backend import TritonBackend, chip_of

# Rounding to bfloat16 moves a typical token by 0.02, and attending to the wrong entries by 0.3.
MOST_TYPICAL_ERROR = 0.06
NARROW = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 32}


def check_architectures(setting):
    prompt = random_prompt(setting.pick(150, 6))
    for name in LARGE:
        model = build_checkpoint(name, setting.folder / name)
        pair = Pair(model, device=str(setting.device), backend="triton", max_batch_size=1)
        assert pair.generation.runner.graphs, "no graphs were captured"
        assert_right(model, prompt, pair.answer(prompt, max_tokens=setting.pick(8, 1)))
    return []


def check_real_widths(setting):
    """Rounding can give a token another expert, so only the typical token must agree closely with torch."""
    device, dtype = setting.device, setting.dtype
    spans = setting.pick(real_widths.SPANS, [(9, 10), (3, 5)])
    changes = setting.pick({}, NARROW)
    for name in setting.pick(real_widths.CONFIGS, ["minimax_m2"]):
        load = partial(real_widths.Layers, name, setting.folder / name, dtype=dtype, device=device, **changes)
        ours = load(TritonBackend(device, dtype, chip_of(device))).step(spans)
        theirs = load(TorchBackend(device, dtype)).step(spans)
        errors = real_widths.relative_errors(ours, theirs)
        assert errors.isfinite().all() and errors.median() < MOST_TYPICAL_ERROR, f"{name} is off by {errors}"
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
