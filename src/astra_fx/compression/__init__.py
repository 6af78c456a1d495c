"""`prune`, and its search over patterns and MLP widths, which combines pruning, distillation and kernel timing."""
