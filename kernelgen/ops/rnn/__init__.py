"""A recurrent layer: `layer` has the loops, `gates` the two products, and `cells` the functions of the gates."""

from kernelgen.ops.rnn.layer import Layer

__all__ = ["Layer"]
