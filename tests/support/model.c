/* Calls a model's object, whose prefix is `net`: model WEIGHTS THREADS WAY [TARGET]
 *
 * WAY is `included` for the included pool and the context's workspace, or `callers` for threads of this program, the
 * weights in memory, and a workspace that ends at a guard page. `cramped` is the first, with a signal stack that is too
 * small for AMX's registers. The streams are 64-bit words: see c_model.py. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "net.h"

typedef struct { void (*task)(void *, int64_t), *job; int64_t index; } Part;

static void *run_part(void *given) {
    Part *part = given;
    part->task(part->job, part->index);
    return NULL;
}

static void parallel(void *shared, int64_t count, void (*task)(void *, int64_t), void *job) {
    pthread_t threads[count];
    Part parts[count];
    ++*(int64_t *)shared;
    for (int64_t i = count; i--;) parts[i] = (Part){task, job, i}, pthread_create(&threads[i], NULL, run_part, &parts[i]);
    for (int64_t i = count; i--;) pthread_join(threads[i], NULL);
}

static int64_t word(void) {
    int64_t value;
    if (fread(&value, 8, 1, stdin) != 1) exit(2);
    return value;
}

static void put(int64_t value) { fwrite(&value, 8, 1, stdout); }

static void put_bytes(const void *data, int64_t size) { put(size), fwrite(data, 1, size, stdout); }

static char *fenced(int64_t size) {
    int64_t page = sysconf(_SC_PAGESIZE), room = (size / page + 1) * page;
    char *memory = mmap(NULL, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory + room, page, PROT_NONE)) exit(2);
    return memory + room - size;
}

int main(int count, char **arguments) {
    int is_callers = !strcmp(arguments[3], "callers");
    int64_t shared = 0;
    kernelgen_options_t options = {count > 4 ? arguments[4] : NULL, atoi(arguments[2]), is_callers ? parallel : NULL, &shared};
    net_model *model;
    net_context *context;
    int32_t status;
    stack_t small = {.ss_sp = fenced(8192), .ss_size = 8192};
    if (!strcmp(arguments[3], "cramped") && sigaltstack(&small, NULL)) return 2;
    if (is_callers) {
        char *weights = fenced((net_WEIGHTS_BYTES + 63) / 64 * 64);
        status = net_load_memory(&model, weights, fread(weights, 1, net_WEIGHTS_BYTES, fopen(arguments[1], "rb")), &options);
    } else {
        status = net_load(&model, arguments[1], &options);
    }
    if (status || (status = net_open(&context, model))) return fputs(net_message(NULL, status), stderr), 1;
    put_bytes(net_target(model), strlen(net_target(model)));

    for (int64_t calls = word(); calls; calls--) {
        kernelgen_tensor_t inputs[net_INPUTS], outputs[net_OUTPUTS];
        for (int i = 0; i < net_INPUTS; i++) {
            inputs[i].rank = word();
            for (int axis = 0; axis < inputs[i].rank; axis++) inputs[i].shape[axis] = word();
            size_t size = word();
            char *data = fenced(size);
            if (fread(data, 1, size, stdin) != size) return 2;
            inputs[i].data = data;
        }
        int64_t size = 0;
        status = is_callers ? net_workspace_size(context, inputs, &size) : 0;
        if (!status) status = net_run(context, inputs, outputs, is_callers ? fenced(size) : NULL, size);
        put(status);
        if (status) put_bytes(net_message(context, status), strlen(net_message(context, status)));
        for (int i = 0; i < net_OUTPUTS; i++) {
            int64_t bytes = word();
            if (status) continue;
            for (int axis = 0; axis < outputs[i].rank; axis++) bytes *= outputs[i].shape[axis];
            put_bytes(outputs[i].shape, 8 * outputs[i].rank), put_bytes(outputs[i].data, bytes);
        }
    }
    put(shared);
    net_close(context);
    net_unload(model);
    return 0;
}
