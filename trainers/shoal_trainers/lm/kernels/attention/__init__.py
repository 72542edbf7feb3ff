"""Flash attention in plain XLA, in Triton for GPUs, and as splash attention for TPUs."""
