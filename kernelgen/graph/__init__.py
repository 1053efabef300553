"""The front end of the graph compiler: from a `graph` config to a graph of primitives.

`lowering` translates each node by the tables in `operators/`. Those call the functions in the other modules here,
which check their operands, fold what is known, and make the primitives.
"""
