"""Inference: kernel selection, loading into packed weights, channel removal and the compile backend."""
