"""`export_onnx`, and the lowering of a model to the operator library for onnxruntime."""
