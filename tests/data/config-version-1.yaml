# A file of format version 1 with every key. It must go on loading as it is, so never edit it.
version: 1
model: some/model
revision: main
served_model_name: name
chat_template: template.jinja
trust_remote_code: false
quantization: int8
draft: some/drafter
draft_quantization: none
draft_ngram: true
draft_ahead: on
max_draft_len: 6
draft_len_schedule: 4:4
draft_width: 2
max_draft_nodes: 12
lookahead: 4,3,4
medusa_choices: [[0], [0, 1]]
max_model_len: 2048
kv_cache_tokens: 4096
max_num_seqs: 8
max_waiting: 0
prefill_chunk: 64
reasoning_config: {start: "<think>", end: "</think>"}
attention_window: 512
attention_sinks: 2
device: cpu
draft_device: cpu
tensor_parallel_size: 2
gpu_memory_utilization: 0.8
deterministic: true
enforce_eager: true
threads: 2
data-parallel-size: 2
draft_replicas: 3
ray_address: 10.0.0.1:6379
placement:
  target:
    resources: {big: 1, CPU: 0.5}
placement_timeout: 1e3
worker_timeout: 2.5
worker_tls: true
request_timeout: 60
host: "::"
port: 8001
grpc_port: 8002
api_key: "012345"
ssl_certfile: README.md
ssl_keyfile: LICENSE
drain_timeout: 0
log_level: warning
