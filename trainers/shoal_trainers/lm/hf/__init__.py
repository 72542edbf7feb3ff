"""Hugging Face's format: `config.json`, tensor names and safetensors files, in and out."""
