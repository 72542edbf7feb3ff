# Gives SmolLM2 sparse attention with DeepSeek-V3.2's recipe, scaled down to a laptop.
# For your own text: shoal run configs/smollm2-sparse.yaml data.train=my.txt run_dir=runs/mine
name: smollm2-sparse
trainer: lm

model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  use_indexer: true # the checkpoint has none, so each layer gets a fresh one
  indexer_topk: 128 # a quarter of the length

data:
  train: sample:python-stdlib
  eval: 0.02
  eval_every_steps: 20
  eval_batches: 2
  seq_len: 512
  batch_size: 2

stages:
  - name: indexer-warmup # the indexers learn to imitate dense attention
    steps: 60
    trainable_parameters_mask: [indexer]
    optimizer: {lr: 3e-3, schedule: wsd, warmup_steps: 5}
    objective: {lm_loss_weight: 0, indexer_sparse_training: false}
  - name: sparse # the model adapts to the keys that they select
    steps: 20
    optimizer: {lr: 5e-5, schedule: cosine, warmup_steps: 3}

checkpoint: {every_steps: 10}
