# MiniMax M2.5 in FP8, on one machine with 8 H200s.
# NOT YET RUN ON GPUS. It is sized by `transom plan --config deploy/recipes/minimax-m2.5.yaml`.
#
#   transom serve --config deploy/recipes/minimax-m2.5.yaml
model: MiniMaxAI/MiniMax-M2.5
device: cuda
tensor-parallel-size: 4
kv-cache-size: 56GiB # on each GPU, beside 55 GiB of weights
