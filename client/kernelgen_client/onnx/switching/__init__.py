"""`install`: programs that were written for ONNX Runtime get our sessions, and its own wherever ours will not do.

ONNX Runtime's classes stay the ones that programs hold, and their methods are patched in place. So it does not matter
who imported or subclassed them, or when.
"""
