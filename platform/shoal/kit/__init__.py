"""Parts for trainer authors: a gradient stage with exact accumulation, AdamW, safetensors."""
