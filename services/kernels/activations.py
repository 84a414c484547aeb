"""The activations that every backend has. It imports no torch, so a model's config can name them."""

from typing import Literal

Activation = Literal["silu", "gelu_tanh", "clamped", "relu2"]
# gpt-oss's activation, for gate g and up u: g * sigmoid(slope * g) * (u + 1), with g and |u| at most the limit.
CLAMPED_SLOPE = 1.702
CLAMPED_LIMIT = 7.0
