"""Everything that reads what version 0.1 stored, and brings it into today's form. The rest knows only that form.

`index` reads a .kgm file of format 1, `seeds` its models' random operators, `runtimes` the runtimes and kernels in
files, bundles and caches, and `tuning_records` the service's records. tests/release/ holds examples of them.
"""
