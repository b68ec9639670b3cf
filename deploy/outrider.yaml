# The server's settings, for `ray up` with either file. Any flag of `outrider serve` is a key.
version: 1

model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct
quantization: int8
host: 0.0.0.0

ray_address: auto
data_parallel_size: 1
draft_replicas: 1
worker_tls: true

# What each replica reserves. The cluster files give every worker host one `target` or one `draft`.
placement:
  target:
    resources: {target: 1}
  draft:
    resources: {draft: 1}
