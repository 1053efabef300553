"""All that generated code asks of the operating system. A port to another system replaces this package.

An image has no symbols to link, so the runtime and the walker call through a `table` of functions that their host
fills. An object for a C program fills that table itself, and calls the C library by name for its `process`, its `files`
with their `bus_errors`, and its CPU `quota`. `cpus` reads the CPU's features, and asks for AMX.
"""
