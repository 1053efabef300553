/* Makes one call of a kernel through the C ABI, for tests that run it under QEMU or in a process of its own.
 *
 * Standard input: a Request, then for each region a Region and its bytes. Each is mapped at its address, with
 * nothing mapped next to it. Standard output: the writable regions after the call, in order. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct { int64_t phases, shared_bytes, thread_bytes, work; } Plan;
typedef struct { char *address; int64_t size, access; } Region;
typedef struct {
    int32_t (*supported)(void);
    int64_t (*packed_size)(void *args);
    void (*pack)(void *args, void *packed);
    int32_t (*plan)(void *args, Plan *plan);
    int64_t (*tasks)(void *args, int64_t phase);
    void (*run)(void *args, int64_t phase, int64_t begin, int64_t end, void *shared, void *local);
    void (*call)(void *args, void *scratch);
    void **args;
    int64_t packed_slot, task_by_task, regions;
} Request;

static void require(int condition, const char *otherwise) {
    if (condition) return;
    fputs(otherwise, stderr);
    exit(1);
}

/* Memory full of NaNs, 64-byte aligned, that ends at a no-access page. */
static char *fenced(int64_t size) {
    int64_t page = sysconf(_SC_PAGESIZE), room = (size / page + 1) * page;
    char *start = mmap(NULL, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(start != MAP_FAILED && !mprotect(start + page, room, PROT_READ | PROT_WRITE), "out of memory");
    memset(start + page, 0xFF, room);
    return start + page + room - (size + 63) / 64 * 64;
}

static void receive(void *into, int64_t size) { require(fread(into, size, 1, stdin) == 1, "short input"); }

static void map(Region *region) {
    receive(region, sizeof *region);
    char *at = mmap(region->address, region->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(at == region->address, "a region's address is taken");
    receive(at, region->size);
    require(!mprotect(at, region->size, region->access), "mprotect failed");
    if (region->access & PROT_EXEC) __builtin___clear_cache(at, at + region->size);
}

/* The least friendly thread pool: single tasks, last first, on alternating threads' scratch. */
static void run_task_by_task(const Request *kernel, const Plan *plan) {
    char *shared = fenced(plan->shared_bytes), *locals[] = {fenced(plan->thread_bytes), fenced(plan->thread_bytes)};
    for (int64_t phase = 0; phase < plan->phases; phase++)
        for (int64_t task = kernel->tasks(kernel->args, phase) - 1; task >= 0; task--)
            kernel->run(kernel->args, phase, task, task + 1, shared, locals[task % 2]);
}

int main(void) {
    Request kernel;
    receive(&kernel, sizeof kernel);
    Region *regions = calloc(kernel.regions, sizeof *regions);
    for (int64_t i = 0; i < kernel.regions; i++) map(&regions[i]);

    require(!kernel.supported || kernel.supported(), "the kernel does not support this CPU");
    char *packed = fenced(kernel.pack ? kernel.packed_size(kernel.args) : 0);
    if (kernel.pack) kernel.pack(kernel.args, packed);
    kernel.args[kernel.packed_slot] = packed;
    Plan plan;
    require(!kernel.plan(kernel.args, &plan), "plan refused the arguments");
    require(plan.shared_bytes % 64 == 0 && plan.thread_bytes % 64 == 0, "scratch is not a multiple of 64 bytes");
    if (kernel.task_by_task) run_task_by_task(&kernel, &plan);
    else kernel.call(kernel.args, fenced(plan.shared_bytes + plan.thread_bytes));

    for (int64_t i = 0; i < kernel.regions; i++)
        if (regions[i].access & PROT_WRITE) fwrite(regions[i].address, regions[i].size, 1, stdout);
    return 0;
}
