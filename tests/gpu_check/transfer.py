"""Pages from one process's pool to another's, over the real link."""

import torch

from gpu_check.setting import row
from transom.services.cli.bench import link

PAGE_BYTES = 256 << 10


def time_transfer(setting):
    pages, sender = setting.pick(256, 4), "cuda:1" if torch.cuda.device_count() > 1 else str(setting.device)
    seconds, transport = link.time_transfer(link.Workload(pages, PAGE_BYTES), (sender, str(setting.device)))
    size = pages * PAGE_BYTES
    measure = f"Transfer of {size >> 20} MiB in 256 KiB pages over {transport}, against a device copy"
    return [row(measure, size / seconds / 1e9, size / setting.copy_seconds(size) / 1e9, "GB/s")]
