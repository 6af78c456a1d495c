"""Stored models: the packed checkpoint, ONNX export, and verification of their sparsity patterns."""
