"""Objects for C programs that hold finished images for several targets, and pick one at run time.

`kernel` forwards a kernel's ABI. `model` is a model's ABI, which does for C what the client does for Python: `weights`
maps and checks the compiled file, `frames` drives the walker, `threads` starts the pool or uses the caller's, and
`messages` explains failures. `streams` keeps a decoder's caches. `records` describes their memory.
"""
