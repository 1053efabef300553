"""The graph compiler: from a `graph` config to kernels' configs and a table of steps. It uses no LLVM.

`lowering` turns ONNX's operators into primitives, by the tables in `operators/`. `planning/` groups those into steps,
gives each result a layout and a place, and assembles the table. `linking` joins that with the kernels' code.
"""
