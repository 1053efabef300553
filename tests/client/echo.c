/* A kernel that writes the runtime sizes that it was given into `seen`. Its arguments are those of test_sizes.py. */
#include <stdint.h>

typedef struct { const void *src; void *dst; int64_t *seen; int64_t sizes[4]; } Args;

int32_t echo_plan(const Args *args, int64_t *plan) {
    plan[0] = 1, plan[1] = plan[2] = plan[3] = 0;
    return 0;
}

void echo_call(const Args *args) {
    for (int i = 0; i < 4; i++) args->seen[i] = args->sizes[i];
}

int64_t echo_tasks(void) { return 1; }

void echo_run(const Args *args) { echo_call(args); }
