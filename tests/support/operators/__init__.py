"""Random valid uses of each of ONNX's operators. `draw` makes a case, and the other modules hold the generators."""

from support.operators import arithmetic, flow, layers, movement, sampling  # noqa: F401  (each adds to the table)
