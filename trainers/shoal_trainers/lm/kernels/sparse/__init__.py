"""DeepSeek Sparse Attention: top-k selection, attention and the indexer's KL loss."""
