"""The transfer benchmark. It needs only torch and Triton: `python -m kvferry_kernels.bench`."""
