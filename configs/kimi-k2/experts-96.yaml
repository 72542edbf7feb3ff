# 12 hosts of 8 H100s, with 96-way expert and 16-way context parallelism.
# docs/benchmarks.md has its memory estimate.
extends: ../kimi-k2-1t.yaml
name: kimi-k2-experts-96
model: {param_dtype: bfloat16}
data: {batch_size: 6}
optimizer: {moment_dtype: bfloat16}
cluster: {accelerator: gpu, type: h100, topology: null, hosts_per_slice: 12, devices_per_host: 8}
mesh: {fsdp: 6, expert: 1, context: 16, expert_axes: [fsdp, context]}
memory: {mode: maximum}
