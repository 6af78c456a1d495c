"""`distill`: knowledge distillation from the dense model into the pruned model."""
