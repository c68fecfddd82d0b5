"""Traces torch modules into ONNX graphs."""
