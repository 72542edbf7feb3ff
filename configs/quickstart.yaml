# A small DeepSeek-V3.2 on Python's own library source, on two host processes of this machine.
# For your own text: shoal run configs/quickstart.yaml data.train=my.txt run_dir=runs/mine
name: quickstart
trainer: lm

model:
  model_type: deepseek_v32
  vocab_size: 257 # 256 bytes and an end-of-document token
  hidden_size: 64
  num_hidden_layers: 2
  num_attention_heads: 4
  q_lora_rank: 32
  kv_lora_rank: 32
  qk_nope_head_dim: 16
  qk_rope_head_dim: 8
  v_head_dim: 16
  first_k_dense_replace: 0 # every layer has experts
  n_routed_experts: 8
  num_experts_per_tok: 2
  moe_intermediate_size: 64
  n_group: 1
  topk_group: 1
  indexer_n_heads: 2
  indexer_head_dim: 16
  indexer_topk: 16

data:
  train: sample:python-stdlib
  eval: 0.02
  eval_every_steps: 25
  eval_batches: 2
  seq_len: 128
  batch_size: 16

# DeepSeek balances its experts at a rate of 0.001, which is too slow for a run this short.
objective: {router_bias_rate: 0.01}

stages:
  - name: dense
    steps: 150
    optimizer: {lr: 5e-3, schedule: wsd, warmup_steps: 20, final_lr_fraction: 0.2}
    objective: {indexer_sparse_training: false, indexer_loss_weight: 0}
  - name: indexer-warmup
    steps: 50
    trainable_parameters_mask: [".*indexer.*"]
    optimizer: {lr: 3e-3}
    objective: {lm_loss_weight: 0, indexer_sparse_training: false}
  - name: sparse
    steps: 50
    optimizer: {lr: 1e-3, schedule: cosine, warmup_steps: 10}
    objective: {indexer_sparse_training: true}

cluster: {slices: 2}
checkpoint: {every_steps: 50}
