"""The code that runs kernels, which is generated like one.

`library` is what the Python client loads: the call `entry`, a `checksum`, and the driver of `phases`, which shares a
`job` among the threads of the `pool` or of `openmp`. The `walker` runs a model's `instructions`, and is linked into
each model. `layout` describes the memory that they and their callers share. Only `system` knows the operating system.
"""
