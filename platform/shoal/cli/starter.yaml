# yaml-language-server: $schema=shoal.schema.json
# A small DeepSeek-V3.2 that trains on a laptop's CPU: `shoal run job.yaml`.
# `shoal schema --markdown` lists every key.
trainer: lm

model:
  model_type: deepseek_v32 # or `pretrained: a-folder-or-hub-id`, in place of these sizes
  vocab_size: 257 # 256 bytes and an end-of-document token
  hidden_size: 64
  num_hidden_layers: 2
  first_k_dense_replace: 0
  num_attention_heads: 4
  q_lora_rank: 32
  kv_lora_rank: 32
  qk_nope_head_dim: 16
  qk_rope_head_dim: 8
  v_head_dim: 16
  n_routed_experts: 8
  num_experts_per_tok: 2
  moe_intermediate_size: 64
  n_group: 1
  topk_group: 1
  use_indexer: false

data:
  train: sample:python-stdlib # or your text, JSON Lines or Parquet: a file, folder, glob or s3://
  eval: 0.02 # holds out the last 2% for evaluation
  seq_len: 128
  batch_size: 16

stages:
  - name: train
    steps: 100
    optimizer: {lr: 5e-3, schedule: cosine, warmup_steps: 10}

cluster: {slices: 1} # {min: 1, max: 4} makes it elastic
checkpoint: {every_steps: 50}
