# Kimi K2 at 32K context on 512 TPU v5p chips, with 128-way expert parallelism.
# Compiled, not run. kimi-k2/ has other meshes.
# To train, add model.pretrained=<its weights> and data.train=<tokens>.
name: kimi-k2-1t
trainer: lm

model:
  model_type: kimi_k2
  dtype: bfloat16
  vocab_size: 163_840
  hidden_size: 7168
  num_hidden_layers: 61
  num_attention_heads: 64
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  max_position_embeddings: 131_072
  rope_parameters:
    rope_type: yarn
    rope_theta: 50_000
    factor: 32
    original_max_position_embeddings: 4096
    beta_fast: 1
    beta_slow: 1
    mscale: 1
    mscale_all_dim: 1
  first_k_dense_replace: 1
  intermediate_size: 18_432
  n_routed_experts: 384
  n_shared_experts: 1
  num_experts_per_tok: 8
  moe_intermediate_size: 2048
  n_group: 1
  topk_group: 1
  routed_scaling_factor: 2.827

data: {train: "sample:random-tokens", seq_len: 32_768, batch_size: 64, microbatch_size: 1}

stages:
  - name: long-context
    steps: 10_000
    optimizer: {lr: 2e-5, schedule: cosine, warmup_steps: 100}

cluster: {accelerator: tpu, type: v5p, topology: 8x8x8}
mesh: {fsdp: -1, expert: 16, context: 8, expert_axes: [expert, context]}
memory: {mode: aggressive}
