"""A recurrent layer: `layer` has the loops, `product` the weights and their tile, `cells` the gates."""

from kernelgen.ops.rnn.layer import Layer

__all__ = ["Layer"]
