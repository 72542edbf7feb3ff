# run/ holds this job, finished. Never write it again: it stands for what users have stored.
name: format-1
model:
  vocab_size: 32
  hidden_size: 8
  num_hidden_layers: 3
  first_k_dense_replace: 1
  intermediate_size: 8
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
  indexer_topk: 8
  initializer_range: 0.3
data: {train: "sample:random-tokens", seq_len: 8, batch_size: 4}
stages:
  - name: sparse
    steps: 2
    trainable_parameters_mask: ['layers\.[02]\.', lm_head]
    optimizer: {lr: 1e-2}
