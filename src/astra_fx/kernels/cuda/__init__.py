"""The CUDA kernels: 2:4 matmuls on sparse tensor cores, in float16, bfloat16, int8 and float8."""
