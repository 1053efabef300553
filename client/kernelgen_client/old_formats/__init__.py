"""Everything that reads what version 0.1 stored, and brings it into today's form. The rest knows only that form.

`index` reads a .kgm file of format 1, `seeds` its models' random operators, `runtimes` the runtimes and kernels in
files, bundles and caches, and `tuning_records` the service's records. tests/release/ holds examples of them.
One part is in the compiler, whose keys depend on it: `kernelgen.schedules.old_formats` names a model's tuned kernels.
"""
