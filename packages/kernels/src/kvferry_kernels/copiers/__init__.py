"""Ways to run a copy plan: Triton kernels, and torch for CPU tensors."""
