"""LoRA. Each of a row's sums has one order, whichever rows share its tile, so no batch changes its bits."""

from transom.services.kernels.cpu.lora.launch import CpuLora

__all__ = ["CpuLora"]
