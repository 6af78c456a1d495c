"""Verification that weights satisfy their sparsity patterns."""
