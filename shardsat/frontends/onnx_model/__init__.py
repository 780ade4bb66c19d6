"""ONNX files. Their weights need not be there."""
