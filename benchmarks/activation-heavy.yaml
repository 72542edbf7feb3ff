# A small dense Qwen3 with many long sequences, once in each memory mode. For `shoal plan --target v6e-4`.
name: activation-heavy
model:
  model_type: qwen3_moe
  dtype: bfloat16
  vocab_size: 8192
  hidden_size: 1024
  num_hidden_layers: 24
  num_attention_heads: 8
  num_key_value_heads: 2
  num_experts: 0
  intermediate_size: 2048
data: {train: "sample:random-tokens", seq_len: 4096, batch_size: 16}
optimizer: {lr: 1e-4}
stages:
  - {name: minimal, steps: 1, memory: {mode: minimal}}
  - {name: balanced, steps: 1, memory: {mode: balanced}}
  - {name: aggressive, steps: 1, memory: {mode: aggressive}}
  - {name: maximum, steps: 1, memory: {mode: maximum}}
