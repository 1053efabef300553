"""The code that runs kernels, generated like one: the thread pool, the call entry and a model's walker."""
