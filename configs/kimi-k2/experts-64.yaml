# 64-way expert parallelism on the same 512 TPU chips. The all-to-all has fewer peers, and there
# are more weights to all-gather.
extends: ../kimi-k2-1t.yaml
name: kimi-k2-experts-64
mesh: {expert: 8}
