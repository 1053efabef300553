"""`tolerance=`: chooses the fastest mix of levels whose error on the caller's samples is within a budget.

| module | job |
|---|---|
| `samples` | reads and checks the samples |
| `measures` | defines the error of an output, and the margin |
| `levels` | finds the levels whose error here says nothing of another target's |
| `search` | builds the model at each level, measures each layer's share, and picks a mix |
| `choice` | the result |
| `remembering` | keeps a result in the client's cache, by all that decided it |
"""
