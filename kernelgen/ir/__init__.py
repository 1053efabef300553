"""The intermediate representation: sizes, tensors and formulas as typed nodes."""
