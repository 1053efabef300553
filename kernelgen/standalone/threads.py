"""The threads of a model in a C program: the runtime's pool, which the model owns, or the caller's."""

from kernelgen.hardware.dtypes import POINTER, S32, S64
from kernelgen.lang import Function, Module, atomic_update, ceil_div, clamp, load, minimum, store
from kernelgen.lang.system import external
from kernelgen.runtime import affinity, pool, system, workers
from kernelgen.runtime.job import Job, Phase
from kernelgen.runtime.layout import LIBC, MAX_THREADS, VERSION, Kernel, Plan, Pool, Record, is_null
from kernelgen.standalone.quota import define_quota
from kernelgen.standalone.records import Context, Model, Options, libc


class Share(Record):
    """One phase, as the caller's threads get it."""

    fields = ("job", *Phase._fields, "float_mode")


def start(model: Model, options: Options) -> None:
    """Fills the model's state. The pool's threads start here, since each keeps the state that it started with."""
    f, module, state = model.f, model.f.module, model.state
    for name in sorted(LIBC.keys() - {"pthread_detach", "pthread_getspecific", "pthread_setspecific"}):
        state[name] = external(f, name)
    state["pthread_getspecific"], state["pthread_setspecific"] = map(f.address, _define_scratch_word(module))
    state["pool"], state["version"], state["threads"] = model.tail, VERSION, minimum(options["threads"], MAX_THREADS)
    cpus = f.call(affinity.define_follow(module), state.base)
    for _ in f.when(options["threads"].eq(0)):
        state["threads"] = clamp(cpus, 1, f.call(define_quota(module)))
    wanted = state["threads"]
    model["parallel"], model["callers_pool"] = options["parallel"], options["pool"]
    model["process"] = libc(f, "getpid").to(S64)
    for is_callers in f.branch(options.flag("parallel")):
        execute = _define_on_callers(module) if is_callers else pool.define_execute(module, "execute", export=False)[0]
        model["execute"] = f.address(execute)
        if is_callers:
            continue
        seats, worker = Pool(model.tail), workers.define_worker(module, workers.define_drain(module))
        for leave_if in f.repeat(lambda: seats["workers"] + 1 < wanted):  # noqa: B023 (it is called at once)
            leave_if(pool.seat_thread(state, seats, worker, seats["workers"] + 1).ne(0))
        state["threads"] = seats["workers"] + 1


def stop(model: Model) -> None:
    """A child of `fork` has no threads to wait for."""
    f, seats = model.f, Pool(model.tail)
    for index in f.loop(1, seats["workers"] + 1):
        atomic_update("xchg", seats.seat(index).address("range"), f.const(workers.DISMISSED))
    workers.wake(model.state, seats, seats["workers"] + 1)
    for index in f.loop(1, seats["workers"] + 1):
        for _ in f.when(model["process"].eq(libc(f, "getpid").to(S64))):
            libc(f, "pthread_join", seats.seat(index)["thread"], system.null(f))
        libc(f, "free", seats.seat(index).pointer("scratch"))


def _define_scratch_word(module: Module) -> tuple[Function, Function]:
    """In place of a thread-specific value. The key is the address of a context's word, so it ends with the context."""
    get = module.function("get_scratch", [POINTER], POINTER)
    get.ret(load(get.args[0], POINTER))
    put = module.function("set_scratch", [POINTER, POINTER], S32)
    store(*put.args)
    put.ret(0)
    return get, put


def _define_on_callers(module: Module) -> Function:
    """`status execute(context, kernel, block)`: each phase that repays threads goes to the caller's `parallel`."""
    task = _define_task(module)
    f = module.function("on_callers", [POINTER] * 3, S32)
    context, plan, job = Context(f.args[0]), Plan(f.stack(Plan.size())), Job(f.stack(Job.size()))
    kernel, limit, model = Kernel(f.args[1]), context["threads"], context.model
    for _ in f.when((status := pool.make_plan(kernel, f.args[2], plan)).ne(0)):
        f.ret(status)
    needed = plan["shared_bytes"] + limit * plan["thread_bytes"]
    scratch = system.thread_scratch(context.state, needed)
    for _ in f.when((needed > 0) & is_null(scratch)):
        f.ret(pool.NO_MEMORY)
    values = [*f.args, plan.base, system.contents(scratch), kernel["work"], f.const(0)]
    for field, value in zip(Job.fields, values, strict=True):
        job[field] = value
    share = Share(f.stack(Share.size()))
    for number in f.loop(plan["phases"]):
        phase = job.phase(number, limit)
        for _ in f.when(phase.threads.eq(1)):
            job.run(phase, 0, phase.tasks, job.callers_scratch)
        for _ in f.when(phase.threads > 1):
            values = [job.base, *phase, system.float_mode(f)]
            for field, value in zip(Share.fields, values, strict=True):
                share[field] = value
            arguments = model.pointer("callers_pool"), phase.threads, f.address(task), share.base
            f.call_pointer(model.pointer("parallel"), None, *arguments)
    system.release_scratch(context.state, scratch, needed)
    f.ret(0)
    return f


def _define_task(module: Module) -> Function:
    """`task(share, index)`. Scratch goes by the index, so any thread may run any, at once or in turn."""
    f = module.function("task", [POINTER, S64])
    share, index, own_mode = Share(f.args[0]), f.args[1], system.float_mode(f)
    job, phase = Job(share.pointer("job")), Phase(*(share[field] for field in Phase._fields))
    begin, end = (ceil_div(phase.tasks * part, phase.threads) for part in (index, index + 1))
    system.set_float_mode(share["float_mode"])
    job.run(phase, begin, end, job.callers_scratch + index * job.plan["thread_bytes"])
    system.set_float_mode(own_mode)
    return f
