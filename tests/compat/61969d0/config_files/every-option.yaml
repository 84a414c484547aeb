model: some/model
host: 0.0.0.0
port: 9000
served-model-name: a-name
max-model-len: 2048
revision: v1
cluster-token: a-token
cluster-token-file: secrets/token
log-format: json
log-level: warning
drain-timeout: 12.5
device: cuda:1
backend: triton
tensor-parallel-size: 2
threads: 3
dtype: float16
tokens-per-block: 16
kv-cache-size: 1.5GiB
gpu-memory-fraction: 0.75
no-cuda-graphs: true
max-num-tokens: 1024
max-batch-size: 12
max-concurrent-transfers: 5
transfer-all-blocks: true
transfer-timeout: 4
step-timeout: 60
insecure: true
swa-scratch-reuse: "off"
host-cache-size: 4GB
disk-cache-size: 1Ti
disk-cache-path: cache/kv
routing: round-robin
max-local-prefill-length: 128
worker-timeout: 7
max-queued-requests: 99
api-key: [old-key, new-key]
chat-template: checkpoint/chat_template.jinja
allowed-origins: ["https://Chat.example.com/, http://localhost:3000", "https://b.example.com"]
context-url: [http://127.0.0.1:8001, http://127.0.0.1:8003/]
generation-url: http://127.0.0.1:8002
serve:
  context: 2
  generation: 3
