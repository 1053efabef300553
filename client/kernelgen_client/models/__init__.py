"""Running a compiled graph: its code, its weights and the frames of its calls. None of this needs the onnx package."""
