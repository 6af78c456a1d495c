"""The ONNX file formats: their construction, and the verification of their weights."""
