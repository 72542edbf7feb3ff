# run/ holds this job as release 0.1.0 left it after SIGTERM, in its second stage, and
# expected.json what that release made of it. Never write them again: they stand for users' runs.
# The tokenizer asks for a BOS token and the third stage returns to the first one's text, so a
# change to how new runs treat either shows here if it reaches stored runs too.
name: stopped
trainer: moe
model:
  vocab_size: 64
  hidden_size: 8
  num_hidden_layers: 1
  first_k_dense_replace: 0
  num_attention_heads: 2
  q_lora_rank: 4
  kv_lora_rank: 4
  qk_nope_head_dim: 4
  qk_rope_head_dim: 2
  v_head_dim: 4
  n_routed_experts: 4
  num_experts_per_tok: 2
  moe_intermediate_size: 4
  n_group: 1
  topk_group: 1
  indexer_n_heads: 8
  indexer_head_dim: 4
  indexer_topk: 4
  initializer_range: 0.3
data: {train: tides.txt, tokenizer: tokenizer, seq_len: 8, batch_size: 4}
optimizer: {lr: 1e-2, eps: 1e-3}
checkpoint: {keep: 1}
stages:
  - name: first
    steps: 3
    objective: {indexer_sparse_training: false, indexer_loss_weight: 0}
  - name: second
    steps: 20
    data: {train: boats.txt}
    optimizer: {schedule: cosine, warmup_steps: 2}
    objective: {indexer_sparse_training: false, indexer_loss_weight: 0}
  - name: third
    steps: 3
    objective: {indexer_sparse_training: true}
