"""The x86-64 kernels: native code that is generated from Python, and its launcher."""
