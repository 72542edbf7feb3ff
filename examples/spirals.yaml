trainer: spirals:Spirals
model: {width: 64}
data: {batch_size: 64, eval: 0.1}
stages:
  - {name: train, steps: 400, optimizer: {lr: 1e-2, schedule: cosine}}
cluster: {slices: {min: 1, max: 2}}
mesh: {across_slices: fsdp}
