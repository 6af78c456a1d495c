"""The CPU kernels as a custom operator library for onnxruntime, generated from Python."""
