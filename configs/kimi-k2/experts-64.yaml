# 64-way experts on the same 512 TPU chips: fewer peers in the all-to-all, more weights to gather.
extends: ../kimi-k2-1t.yaml
name: kimi-k2-experts-64
mesh: {expert: 8}
