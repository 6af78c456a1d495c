"""Sparsity patterns as tensor operations: layouts, pattern names, sparsekit specs, top-k and counting."""
