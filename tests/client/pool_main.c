/* Drives the runtime's pool without Python. The test defines STATE, KERNEL and POOL_BYTES. */
#define _GNU_SOURCE
#include <assert.h>
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "probe.c"

enum { PHASES = 5, TASKS = 24 };

int32_t runtime_execute(int64_t *state, int64_t *kernel, Args *args);

static _Alignas(128) char pool[POOL_BYTES];

static void *make_calls(void *state) {
    int64_t kernel[] = {KERNEL};
    Row rows[PHASES * TASKS];
    int shared_calls = 0;
    for (int call = 0; call < 100 || shared_calls < 10; call++) {
        Settings settings = {PHASES, TASKS, 1 << 30, 64 * (call % 7), 64 * call, call % 2 * 10000, 0, call % 4 ? 0 : 0x12};
        Args args = {&settings, memset(rows, 0, sizeof rows), PHASES * TASKS, NULL};
        fesetround(call % 3 ? FE_TONEAREST : FE_UPWARD);
        if (call % 10 == 1) usleep(2000); /* the workers fall asleep */
        assert(runtime_execute(state, kernel, &args) == 0);
        int helped = 0;
        for (int i = 0; i < PHASES * TASKS; i++) {
            assert(rows[i].runs == (i % TASKS < tasks_of(&args, i / TASKS)) && !rows[i].faults);
            assert(!rows[i].runs || rows[i].float_mode == float_mode());
            helped |= rows[i].runs && rows[i].thread != (intptr_t)__builtin_thread_pointer();
        }
        shared_calls += helped;
    }
    return NULL;
}

int main(void) {
    pthread_key_t key;
    pthread_key_create(&key, free);
    int64_t state[] = {STATE};
    pthread_t other; /* a second caller, at the same time */
    assert(pthread_create(&other, NULL, make_calls, state) == 0);
    make_calls(state);
    pthread_join(other, NULL);
    puts("ok");
    exit(0); /* not by returning: spinning workers still read `state` from this frame */
}
