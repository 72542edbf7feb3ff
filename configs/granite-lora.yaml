# Tunes Granite, a mixture of 32 experts with 1.3B parameters, on chats with LoRA.
extends: smollm2-lora.yaml
name: granite-lora

model:
  pretrained: ibm-granite/granite-3.1-1b-a400m-instruct
  param_dtype: float32 # on an accelerator choose bfloat16, as published, to halve the memory
  lora: {rank: 4, alpha: 8, targets: all-linear} # each expert gets its own adapters

data: {batch_size: 1}
