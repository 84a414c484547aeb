# A large model on six GPUs, with four ranks for context and two for generation:
# docker compose -f deploy/compose.yaml -f deploy/compose.ranks.yaml up --build
services:
  context:
    command: [context, --device, "cuda:0", --tensor-parallel-size, "4"]
  generation:
    command: [generation, --device, "cuda:4", --tensor-parallel-size, "2"]
