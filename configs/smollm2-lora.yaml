# Tunes SmolLM2 on chats with LoRA. The sample asks about Python's library, and its docs answer.
# For your own chats: shoal run configs/smollm2-lora.yaml data.train=chats.jsonl run_dir=runs/mine
name: smollm2-lora
trainer: lm

model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8, alpha: 16, targets: all-linear}

data:
  train: sample:python-chats
  eval: 0.05
  eval_every_steps: 10
  eval_batches: 4
  seq_len: 256
  batch_size: 2

stages:
  - name: tune
    steps: 20 # or epochs: 1
    optimizer: {lr: 1e-3, schedule: cosine, warmup_steps: 3}

checkpoint: {every_steps: 10}
