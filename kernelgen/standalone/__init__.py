"""Objects for C programs that hold finished images for several targets, and pick one at run time.

`kernel` forwards a kernel's ABI. `model` is a model's ABI, which does for C what the client does for Python: `weights`
maps and checks the compiled file, with `bus_errors` against its truncation, `frames` drives the walker, `threads`
shares out its steps among as many as `quota` allows, and `messages` explains failures.
"""
