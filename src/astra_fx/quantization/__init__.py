"""`quantize`: post-training int8 or float8 quantization that preserves sparsity."""
