# Qwen3-30B-A3B on 64 TPU v6e chips, with saved activations offloaded. Compiled, not run.
# To train, add data.train=<your data>, and model.pretrained=Qwen/Qwen3-30B-A3B for its weights.
name: qwen3-30b-a3b
trainer: lm

model:
  model_type: qwen3_moe
  dtype: bfloat16
  vocab_size: 151_936
  hidden_size: 2048
  num_hidden_layers: 48
  num_attention_heads: 32
  num_key_value_heads: 4
  head_dim: 128
  max_position_embeddings: 40_960
  rope_parameters: {rope_theta: 1e6}
  num_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 768
  norm_topk_prob: true

data: {train: "sample:random-tokens", seq_len: 8192, batch_size: 128}

stages:
  - name: pretrain
    steps: 10_000
    optimizer: {lr: 3e-5, schedule: cosine, warmup_steps: 200}

cluster: {accelerator: tpu, type: v6e, topology: 8x8}
mesh: {fsdp: -1, expert: 8}
memory: {mode: balanced, offload_activations: true}
