# Next-word prediction with a pipelined embedding table, on two host processes. Needs no download.
name: embedding
trainer: embedding

model:
  task: next_word
  pipelined: true
  vocab_size: 2048
  embedding_size: 16
  context: 8
  hidden_sizes: [128]
  table_optimizer: {name: rowwise_adam}

data:
  train: sample:python-stdlib
  eval: 0.02
  eval_every_steps: 250
  batch_size: 256

optimizer: {lr: 3e-3, weight_decay: 0}
objective: {table_lr: 1e-2}

stages:
  - name: train
    steps: 1000
  - name: anneal-dense
    steps: 250
    trainable_parameters_mask: [dense]
    optimizer: {schedule: linear}

cluster: {slices: 2}
checkpoint: {every_steps: 250}
