"""The loop IR, the lowering to it, and what the writers of C and CUDA share."""
