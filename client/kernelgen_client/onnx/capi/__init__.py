"""The part of ONNX Runtime's inner package that programs import."""
