"""A compiled model as one file, with its code and its packed weights. docs/kgm.md describes the format.

`layout` is the container, and `index` what it says of the model. `compiling` writes a file, and `opening` runs
one. That file is a `mapping`, which `watching` checks before and after each call.
"""
