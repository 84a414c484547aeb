"""Teaches Triton's interpreter TF32, whose products it would otherwise take in full float32."""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_KEPT_BITS = np.uint32(0xFFFFE000)


def teach_tf32(monkeypatch):
    """Tensor cores do not round a float32 operand. They ignore its last 13 bits, so all errors have one sign."""
    dot = InterpreterBuilder.create_dot

    def dot_truncated(builder, left, right, sums, precision, *rest):
        if precision.name == "TF32":
            left, right = _truncated(left), _truncated(right)
        return dot(builder, left, right, sums, precision, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot_truncated)


def _truncated(handle):
    if handle.dtype.scalar != tl.float32:
        return handle
    return TensorHandle((handle.data.view(np.uint32) & _KEPT_BITS).view(np.float32), tl.float32)
