"""Utilities that are independent of sparsity: file I/O, threads, timing, introspection and model calls."""
