"""From files to the batch of a step: sources, then a token cache, then packed examples."""
