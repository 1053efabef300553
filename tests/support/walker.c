/* Makes one call of a model on one thread, for tests that run it under QEMU.
 *
 * Standard input is 64-bit words, and arrays of bytes that each follow their length: see walker.py. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { NEXT, FRAME, IMAGE, EXECUTE, STATE, ARENA, WORKSPACE, STEPPING, CALLS, DETAIL, ADDRESS };
enum { PAUSED = -3, WANTS_WEIGHT = -4 };
typedef struct { int64_t phases, shared_bytes, thread_bytes, work; } Plan;
typedef struct { int32_t (*plan)(void *, Plan *); void *tasks, *run; void (*call)(void *, void *); } Kernel;

static int64_t *frame;
static int32_t (*walk)(int64_t *);

static int64_t word(void) {
    int64_t value;
    if (fread(&value, 8, 1, stdin) != 1) exit(2);
    return value;
}

static int64_t room(int64_t size) { return (int64_t)memset(aligned_alloc(4096, (size / 4096 + 1) * 4096), 0, size); }

/* To that address, or to new memory. */
static int64_t bytes(int64_t address) {
    size_t size = word();
    address = address ? address : room(size);
    if (fread((void *)address, 1, size, stdin) != size) exit(2);
    return address;
}

static int32_t execute(void *state, Kernel *kernel, void *block) {
    Plan plan;
    int32_t status = kernel->plan(block, &plan);
    if (status) return status;
    void *scratch = (void *)room(plan.shared_bytes + plan.thread_bytes);
    kernel->call(block, scratch);
    free(scratch);
    return 0;
}

static void section(void) {
    frame[NEXT] = word();
    for (int32_t status; (status = walk(frame));) {
        if (status == WANTS_WEIGHT) bytes(frame[ADDRESS]);
        else if (status != PAUSED) fprintf(stderr, "the walker's status is %d", status), exit(1);
    }
}

/* Of an output: a factor, and the registers of its free sizes. */
static int64_t size(void) {
    int64_t total = word();
    for (int64_t count = word(); count; count--) total *= frame[word()];
    return total;
}

int main(void) {
    void *state[] = {0, 0, 0, aligned_alloc, clock_gettime, free, madvise};
    int64_t length = word(), image = bytes(0);
    if (mprotect((void *)image, length, PROT_READ | PROT_EXEC)) return 2;
    __builtin___clear_cache((char *)image, (char *)image + length);
    walk = (void *)(image + word());
    frame = calloc(word(), 8);
    frame[FRAME] = (int64_t)frame, frame[IMAGE] = image, frame[EXECUTE] = (int64_t)execute, frame[STATE] = (int64_t)state;
    section();
    frame[ARENA] = room(frame[word()]);
    frame[WORKSPACE] = room(frame[word()]);
    if (word()) bytes(frame[ARENA]); /* packed already */
    else section();
    for (int64_t count = word(), i; count; count--) i = word(), frame[i] = word();
    for (int64_t count = word(), i; count; count--) i = word(), frame[i] = bytes(0);
    section();
    frame[WORKSPACE] = room(frame[word()]);
    for (int64_t count = word(), i; count; count--) i = word(), frame[i] = room(size());
    section();
    for (int64_t count = word(), i; count; count--) i = word(), fwrite((void *)frame[i], 1, size(), stdout);
    return 0;
}
