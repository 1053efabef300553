"""The tables and rules that the client and generated code both follow.

The client applies them in Python, often before it has any code. The compiler imports them, and writes the same rules
into the objects for C programs. So a rule here takes plain ints and the compiler's runtime values alike: it uses no
`==`, `and` or `if` on a number. This package imports only the standard library, and its source counts in every key.
Every process that opens a model imports it, so it has plain tuples and ints: a named tuple or an enum takes 0.2 ms.
"""
