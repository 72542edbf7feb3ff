# Trains every weight of the published model that `model.pretrained` names, on one device.
name: full-tuning
trainer: lm
model: {dtype: float32}
data: {train: "sample:random-tokens", seq_len: 512, batch_size: 4}
stages:
  - {name: dense, steps: 4, optimizer: {name: adamw, lr: 3e-5}}
cluster: {slices: 1, devices_per_host: 1}
