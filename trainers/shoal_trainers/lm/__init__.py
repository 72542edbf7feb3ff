"""The DeepSeek-V3.2 mixture-of-experts language model, and its staged training."""
