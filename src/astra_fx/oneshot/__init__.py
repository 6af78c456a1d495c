"""One-shot pruning of a trained model from calibration batches."""
