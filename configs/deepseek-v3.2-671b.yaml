# DeepSeek-V3.2 on 512 TPU v5p chips, with DeepSeek's two-stage recipe. Compiled, not run.
# To train, add model.pretrained=<DeepSeek-V3.1's weights> and data.train=<long documents>.
name: deepseek-v3.2-671b
trainer: lm

model:
  model_type: deepseek_v32
  dtype: bfloat16
  vocab_size: 129_280
  hidden_size: 7168
  num_hidden_layers: 61
  num_attention_heads: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  max_position_embeddings: 163_840
  rope_parameters:
    {rope_type: yarn, factor: 40, original_max_position_embeddings: 4096, mscale: 1, mscale_all_dim: 1}
  first_k_dense_replace: 3
  intermediate_size: 18_432
  n_routed_experts: 256
  n_shared_experts: 1
  num_experts_per_tok: 8
  moe_intermediate_size: 2048
  n_group: 8
  topk_group: 4
  routed_scaling_factor: 2.5
  indexer_n_heads: 64
  indexer_head_dim: 128
  indexer_topk: 2048

data: {train: "sample:random-tokens", seq_len: 131_072, microbatch_size: 1}

stages:
  - name: indexer-warmup
    steps: 1000
    data: {batch_size: 16}
    trainable_parameters_mask: [".*indexer.*"]
    optimizer: {lr: 1e-3}
    objective: {lm_loss_weight: 0, indexer_sparse_training: false}
    memory: {mode: minimal} # only the indexer has a backward pass
  - name: sparse
    steps: 15_000
    data: {batch_size: 480}
    optimizer: {lr: 7.3e-6}
    objective: {indexer_sparse_training: true}
    memory: {mode: aggressive}

cluster: {accelerator: tpu, type: v5p, topology: 8x8x8}
# 32 devices share each sequence, so the warm-up's 16 sequences fill the slice.
# Each device holds one expert of each layer.
mesh: {fsdp: -1, expert: 8, context: 32, expert_axes: [expert, context]}
