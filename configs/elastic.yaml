# A run that continues on whatever hosts it has. To watch it lose one and get it back:
#   shoal drill configs/elastic.yaml
extends: quickstart.yaml
name: elastic

model: {num_hidden_layers: 1}
data: {eval: null}
stages:
  - name: sparse
    steps: 400
    optimizer: {lr: 3e-3, schedule: cosine, warmup_steps: 20}
    objective: {indexer_sparse_training: true}

cluster:
  slices: {min: 1, max: 2}
checkpoint: {every_steps: 20, every_seconds: 60, keep_every: 100}
