"""Sparse training, and distillation of pruned models."""
