"""Generates the native CPU kernels as LLVM IR. Nothing here depends on torch."""
