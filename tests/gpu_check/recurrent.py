"""Recurrent layers: that their kernels and whole models are right, and how fast the kernels are."""

from functools import partial

import torch

from gpu_check.answers import check_streams
from gpu_check.setting import row
from support import draft_cases
from support import recurrent_cases as cases
from support.checkpoints import build_checkpoint
from transom.services.kernels.triton.recurrent import TritonRecurrent

SMALL_SHAPES = {rule: cases.Shape(rule, 1, 1, 8, 8) for rule in ("delta", "mamba2")}


def published(*names):
    return {name: cases.PUBLISHED[name] for name in names}


def check_scans(setting):
    dtype, device = setting.dtype, setting.device
    spans = setting.pick(cases.RAGGED, [(3, 4), (0, 2)])
    scan = TritonRecurrent(dtype).scan
    shapes = published("qwen3.5-27b", "nemotron-3-nano", "nemotron-h-56b")
    shapes |= {rule: cases.SHAPES[rule] for rule in SMALL_SHAPES}
    for shape in setting.pick(shapes, SMALL_SHAPES).values():
        for alter in setting.pick([None, cases.with_a_repeated_token], [None]):
            cases.check_scan(scan, shape, dtype, spans, device, alter)
        cases.check_padding(scan, shape, dtype, device)
        streams = setting.pick(draft_cases.STREAMS, [(3, 1, 1)])
        draft_cases.check_recurrent_drafts(TritonRecurrent(dtype), shape, dtype, streams, device)
    for other in setting.pick([torch.float16, torch.float32], []):
        for shape in published("qwen3.5-27b", "nemotron-3-nano").values():
            cases.check_scan(TritonRecurrent(other).scan, shape, other, spans, device)
    # After a sudden decay an output rests on one product of q and k, which their rounding to 16 bits can spoil.
    for rule in setting.pick(SMALL_SHAPES, []):
        scan = TritonRecurrent(torch.float32).scan
        cases.check_scan(scan, cases.SHAPES[rule], torch.float32, spans, device, cases.with_sudden_decays)
    return []


def time_scans(setting):
    bandwidth = setting.bandwidth() / 1e9
    tokens = setting.pick(8192, 3)
    rows = []
    for name, shape in setting.pick(published("qwen3.5-27b", "nemotron-3-nano"), SMALL_SHAPES).items():
        state_bytes = 4 * shape.value_heads * shape.key_size * shape.value_size
        for streams in setting.pick((128, 1), (1,)):
            speed = 2 * streams * state_bytes / scan_seconds(setting, shape, [(9, 10)] * streams) / 1e9
            measure = f"Recurrent decode, {name}, {streams} streams, against copy bandwidth"
            rows.append(row(measure, speed, bandwidth, "GB/s", ">= 0.8" if streams > 1 else ""))
        token_bytes = (shape.projected_width + shape.value_heads * shape.value_size) * setting.dtype.itemsize
        speed = tokens * token_bytes / scan_seconds(setting, shape, [(0, tokens)]) / 1e9
        measure = f"Recurrent prefill, {name}, {tokens} tokens' input and output, against copy bandwidth"
        rows.append(row(measure, speed, bandwidth, "GB/s"))
    return rows


def scan_seconds(setting, shape, spans):
    arguments, _ = cases.scan_inputs(shape, spans, setting.dtype, setting.device)
    return setting.kernel_seconds(partial(TritonRecurrent(setting.dtype).scan, *arguments))


def check_answers(setting):
    for name in setting.pick(["qwen3.5", "nemotron-h"], ["nemotron-h"]):
        model = build_checkpoint(name, setting.folder / name)
        check_streams(setting, model, setting.pick((150, 37, 3), (3,)), max_tokens=setting.pick(24, 1))
    return []
