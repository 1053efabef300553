"""From a graph of primitives to a plan: the configs of its kernels, and the table of steps that calls them.

| module | job |
|---|---|
| `plan` | the way in: lowers, runs the passes, plans and assembles |
| `groups` | decides which tensors are written to memory |
| `planner` | walks the graph, and writes the steps for each of those |
| `drafting`, `indexing` | turn a group of tensors into a formula over loops |
| `nests`, `epilogues`, `layers`, `attention`, `bodies` | one kind of step each |
| `storage`, `steps`, `writer` | where tensors lie, what a step is, and the steps so far |
| `loading`, `memory` | order the preparing of weights, and share buffers by lifetime |
| `assembler`, `manifest` | write the table, and describe it |
| `linking`, `tuning` | join a plan with its kernels' code, and list its schedules. The service imports only these |
"""
