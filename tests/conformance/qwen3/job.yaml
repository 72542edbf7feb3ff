name: qwen3
trainer: moe
model:
  pretrained: model
  dtype: float32
data:
  train: tokens.npy
  shuffle: false
  seq_len: 18
  batch_size: 6
stages:
- name: pretrain
  steps: 2
  optimizer:
    name: adamw
    b1: 0.9
    b2: 0.95
    eps: 0.01
    weight_decay: 0.0
    lr: 0.0005
    clip_norm: null
    reset: true
  objective:
    lm_loss_weight: 1.0
    indexer_loss_weight: 0.0
    indexer_sparse_training: false
    balance_loss_weight: 0.0
    router_bias_rate: 0.0
