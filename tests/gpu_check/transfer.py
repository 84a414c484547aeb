"""Scattered pages from one process's pool to another's, as workers move them: planned, packed, sent and unpacked."""

import torch

from gpu_check.setting import row
from transom.services.cli.bench import link

PAGE_BYTES = 256 << 10


def time_transfer(setting):
    # About what 8,000 tokens of Llama-8B take, so that the first and the last message do not decide the figure.
    workload = link.Workload(setting.pick(4096, 4), PAGE_BYTES)
    sender = "cuda:1" if torch.cuda.device_count() > 1 else str(setting.device)
    seconds, transport = link.time_transfer(workload, (sender, str(setting.device)))
    size = workload.pages * PAGE_BYTES
    measure = f"Transfer of {size >> 20} MiB in scattered 256 KiB pages over {transport}, against a device copy"
    return [row(measure, size / seconds / 1e9, size / setting.copy_seconds(size) / 1e9, "GB/s")]
