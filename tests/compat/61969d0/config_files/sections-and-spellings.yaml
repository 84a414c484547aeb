model: some/model
context: 2                  # a count, beside the section of the same name
port: "0"
kv_cache_size: 2 GiB
swa_scratch_reuse: off      # YAML would read this as false
--no-block-reuse: yes
served-model-name: 1.10     # and this as 1.1
threads:

context: &shared
  max-num-tokens: '4096'
  kv-cache-size: 2GB
  log-level: error
generation:
  <<: *shared
  kv-cache-size: 512Mi
  no-block-reuse: false
router:
  port: 8080
  api-key: only-key
  max-local-prefill-length: auto
  generation-url:
    - http://127.0.0.1:8002
    - https://workers.example.com
