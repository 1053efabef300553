"""The client's native half, generated like a kernel: the thread pool, the entries that Python calls, and a checksum."""

from kernelgen.hardware.targets import Target
from kernelgen.lang import Module, Value
from kernelgen.runtime import openmp
from kernelgen.runtime.checksum import define_checksum
from kernelgen.runtime.entry import define_entry
from kernelgen.runtime.job import Job, Phase
from kernelgen.runtime.phases import define_execute, define_perform
from kernelgen.runtime.pool import ThreadPool
from kernelgen.runtime.repeating import define_bind


def generate(target: Target, prefix: str) -> str:
    module = Module(target)
    pool = ThreadPool(module)

    def share_out(job: Job, phase: Phase, limit: Value) -> Value:
        following = job.f.var(0)
        for has_team in job.f.branch(openmp.has_team(job)):
            if has_team:
                following.value = openmp.share_out(job, phase, limit)
            else:
                following.value = pool.share_out(job, phase, limit)
        return following.value

    perform = define_perform(module, share_out)
    define_execute(module, f"{prefix}_execute", perform, export=True)
    define_entry(module, f"{prefix}_enter", perform)
    define_bind(module, f"{prefix}_bind")
    define_checksum(module, f"{prefix}_checksum")
    return module.text()
