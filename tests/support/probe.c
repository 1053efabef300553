/* A kernel that records how it is driven. Its arguments are those of probe.py. */
#include <stdint.h>

typedef struct { int64_t phases, tasks, work, shared_bytes, thread_bytes, delay, status, heavy; } Settings;
typedef struct { int64_t runs, thread, float_mode, faults; } Row;
typedef struct { const Settings *settings; Row *rows; int64_t row_count; const void *packed; } Args;

static int64_t float_mode(void) {
#ifdef __x86_64__
    return __builtin_ia32_stmxcsr() & ~0x3F;
#else
    return __builtin_aarch64_get_fpcr();
#endif
}

int32_t probe_plan(const Args *args, int64_t *plan) {
    const Settings *s = args->settings;
    plan[0] = s->phases, plan[1] = s->shared_bytes, plan[2] = s->thread_bytes, plan[3] = s->work;
    return s->status;
}

/* Phases differ in size; some have one task and some none. */
static int64_t tasks_of(const Args *args, int64_t phase) {
    return phase % 4 == 0 ? args->settings->tasks : phase % 4 == 1 ? args->settings->tasks / 2 : phase % 4 - 2;
}

int64_t probe_tasks(const Args *args, int64_t phase) { return tasks_of(args, phase); }

/* The phases whose bits are set in `heavy` share all the work. With none set, every phase has an equal share. */
int64_t probe_work(const Args *args, int64_t phase) {
    const Settings *s = args->settings;
    if (!s->heavy) return s->work / s->phases;
    int64_t count = 0;
    for (int64_t bits = s->heavy; bits; bits >>= 1) count += bits & 1;
    return phase < 63 && s->heavy >> phase & 1 ? s->work / count : 0;
}

static void run(const Args *args, int64_t phase, int64_t begin, int64_t end, char *shared, volatile char *local) {
    const Settings *s = args->settings;
    if (s->tasks > args->row_count) { /* too many to record one by one */
        __atomic_fetch_add(&args->rows[0].runs, end - begin, __ATOMIC_RELAXED);
        return;
    }
    for (int64_t task = begin; task < end; task++) {
        Row *row = &args->rows[phase * s->tasks + task];
        int64_t faults = (s->thread_bytes && (uintptr_t)local % 64) + (s->shared_bytes && (uintptr_t)shared % 64);
        if (s->shared_bytes) shared[0] = shared[s->shared_bytes - 1] = 1;
        for (int64_t i = 0; phase && i < tasks_of(args, phase - 1); i++) /* the phase before must be over */
            faults += args->rows[(phase - 1) * s->tasks + i].runs != 1;
        if (s->thread_bytes) local[0] = local[s->thread_bytes - 1] = task;
        row->thread = (intptr_t)__builtin_thread_pointer();
        for (volatile int64_t i = 0; i < __atomic_load_n(&s->delay, __ATOMIC_RELAXED); i++) {}
        if (s->thread_bytes) faults += local[0] != (char)task || local[s->thread_bytes - 1] != (char)task;
        row->float_mode = float_mode(), row->faults = faults;
        __atomic_fetch_add(&row->runs, 1, __ATOMIC_RELAXED);
    }
}

void probe_run(const Args *args, int64_t phase, int64_t begin, int64_t end, char *shared, char *local) {
    run(args, phase, begin, end, shared, local);
}

void probe_call(const Args *args, char *scratch) {
    for (int64_t phase = 0; phase < args->settings->phases; phase++)
        run(args, phase, 0, tasks_of(args, phase), scratch, scratch + args->settings->shared_bytes);
}
