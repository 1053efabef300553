"""The intermediate representation.

| module | holds |
|---|---|
| `algebra`, `checks` | sizes, and the relations between them that a call must satisfy |
| `tensors` | what all primitives share, and the builder that makes them |
| `nodes`, `products`, `graphs` | the primitives, one class for each |
| `views`, `folding` | the normal form of views, and arithmetic on values that are known while compiling |
| `patterns`, `rewriting` | how a pass matches a primitive, and replaces it |
| `printing`, `verifying` | a graph as text, and a test of its invariants |
| `formulas` | the elementwise expression inside one kernel |
"""
