# DeepSeek V4-Flash with its FP4 experts, on one machine with 8 H100s.
# NOT YET RUN ON GPUS. It is sized by `transom plan --config deploy/recipes/deepseek-v4-flash.yaml`.
#
#   transom serve --config deploy/recipes/deepseek-v4-flash.yaml
model: deepseek-ai/DeepSeek-V4-Flash
device: cuda
tensor-parallel-size: 4
kv-cache-size: 20GiB # on each GPU, beside 37 GiB of weights
