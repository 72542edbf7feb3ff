"""Gets pretrained models' and tokenizers' files, and keeps what a run needs of them."""
