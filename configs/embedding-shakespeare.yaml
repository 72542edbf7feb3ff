# Memorises the first 256 windows of a text, which you give as data.train=tinyshakespeare.txt.
name: embedding-shakespeare
trainer: embedding

model:
  task: next_word
  pipelined: true
  vocab_size: 2048
  embedding_size: 8
  context: 16
  hidden_sizes: [8]
  activation: none
  table_optimizer: {name: sgd}

data: {batch_size: 256, limit: 256, shuffle: false}

stages:
  - name: memorise
    steps: 1000
    optimizer: {lr: 0.005, b2: 0.999, weight_decay: 0, clip_norm: null}

checkpoint: {every_steps: 500}
