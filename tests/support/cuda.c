/* A stand-in for the CUDA driver. In place of PTX it loads the same kernel built for the CPU (see gpu.py).
 *
 * Device memory ends at a page that nothing may touch, and the host cannot touch the rest either: it is accessible only
 * during a copy or a launch.
 */
#include "ptx.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, INVALID_PTX = 218, NOT_FOUND = 500, SLOTS = 1024 };
enum { NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900, CAPTURE_IMPLICIT = 906 };
typedef struct { char *pages, *start; size_t room, size; } Allocation;
typedef struct { int id, padding, value, rest[15]; } LaunchAttribute;
typedef struct { unsigned grid[3], block[3], shared; void *stream; LaunchAttribute *attributes; unsigned count; } LaunchConfig;

/* Set and read by the tests. */
int mock_init_status, mock_version = 12040, mock_devices = 2, mock_capabilities[2] = {90, 80};
int mock_allocations, mock_modules, mock_launches, mock_syncs, mock_last_device, mock_last_blocks, mock_fail_after = -1;
int mock_pools = 1, mock_multiprocessors = 4, mock_broken_captures;
void *mock_last_stream, *mock_captured_stream;

static Allocation allocations[SLOTS];
static __thread intptr_t contexts[8];
static __thread int depth;

#define IN_CONTEXT if (!depth) return INVALID_CONTEXT
#define NOT_CAPTURING if (mock_captured_stream) return mock_broken_captures++, CAPTURE_UNSUPPORTED

static void protect_all(int access) {
    for (Allocation *a = allocations; a < allocations + SLOTS; a++)
        if (a->pages) mprotect(a->pages + getpagesize(), a->room, access);
}

static int on_device(const char *start, size_t size) {
    for (Allocation *a = allocations; a < allocations + SLOTS; a++)
        if (a->pages && a->start <= start && start + size <= a->start + a->size) return 1;
    return 0;
}

static int copy(char *to, const char *from, size_t size, int to_device, int from_device) {
    IN_CONTEXT;
    if (size && (on_device(to, size) != to_device || on_device(from, size) != from_device)) return INVALID_VALUE;
    protect_all(PROT_READ | PROT_WRITE);
    memcpy(to, from, size);
    protect_all(PROT_NONE);
    return 0;
}

int cuInit(unsigned flags) { return mock_init_status; }
int cuDriverGetVersion(int *version) { return *version = mock_version, 0; }
int cuGetErrorString(int error, const char **text) { return *text = error == 100 ? "no CUDA-capable device" : "?", 0; }
int cuDeviceGetCount(int *count) { return *count = mock_devices, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxRetain(intptr_t *context, int device) { return *context = 0x100000000 + device, 0; }
int cuCtxGetCurrent(intptr_t *context) { return *context = depth ? contexts[depth - 1] : 0, 0; }
int cuCtxPushCurrent_v2(intptr_t context) { return context >> 32 ? contexts[depth++] = context, 0 : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(intptr_t *context) { IN_CONTEXT; return *context = contexts[--depth], 0; }
int cuCtxSynchronize(void) { IN_CONTEXT; NOT_CAPTURING; return 0; }
int cuStreamSynchronize(void *stream) { IN_CONTEXT; NOT_CAPTURING; return mock_syncs++, 0; }
int cuMemcpyHtoDAsync_v2(char *to, const char *from, size_t size, void *stream) { return copy(to, from, size, 1, 0); }
int cuMemcpyDtoHAsync_v2(char *to, const char *from, size_t size, void *stream) { return copy(to, from, size, 0, 1); }
int cuMemcpyDtoDAsync_v2(char *to, const char *from, size_t size, void *stream) { return copy(to, from, size, 1, 1); }

int cuStreamIsCapturing(void *stream, int *status) {
    IN_CONTEXT;
    if (mock_captured_stream && stream == (void *)1) return CAPTURE_IMPLICIT;
    return *status = stream && stream == mock_captured_stream, 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    if (attribute == 16) return *value = mock_multiprocessors, 0;
    if (attribute == 115) return *value = mock_pools, 0;
    *value = attribute == 75 ? mock_capabilities[device] / 10 : mock_capabilities[device] % 10;
    return attribute == 75 || attribute == 76 ? 0 : INVALID_VALUE;
}

int cuMemAlloc_v2(char **address, size_t size) {
    IN_CONTEXT;
    Allocation *a = allocations;
    while (a < allocations + SLOTS && a->pages) a++;
    if (!size) return INVALID_VALUE;
    if (a == allocations + SLOTS || (mock_fail_after >= 0 && mock_fail_after-- == 0)) return OUT_OF_MEMORY;
    size_t page = getpagesize(), room = (size + page - 1) / page * page;
    char *pages = mmap(NULL, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *a = (Allocation){pages, *address = pages + page + room - size, room, size};
    return mock_allocations++, 0;
}

int cuMemFree_v2(char *address) {
    IN_CONTEXT;
    for (Allocation *a = allocations; a < allocations + SLOTS; a++)
        if (a->pages && a->start == address) {
            munmap(a->pages, a->room + 2 * getpagesize());
            return a->pages = NULL, mock_allocations--, 0;
        }
    return INVALID_VALUE;
}

int cuMemAllocAsync(char **at, size_t size, void *stream) { return mock_pools ? cuMemAlloc_v2(at, size) : NOT_SUPPORTED; }
int cuMemFreeAsync(char *at, void *stream) { return mock_pools ? cuMemFree_v2(at) : NOT_SUPPORTED; }

/* The CPU's version lies beside this library, under the Adler-32 sum of the PTX. */
int cuModuleLoadData(void **module, const unsigned char *ptx) {
    IN_CONTEXT;
    uint32_t low = 1, high = 0;
    for (; *ptx; ptx++) low = (low + *ptx) % 65521, high = (high + low) % 65521;
    char path[4096];
    snprintf(path, sizeof path, "%s/%u.so", FOLDER, high << 16 | low);
    return (*module = dlopen(path, RTLD_NOW)) ? mock_modules++, 0 : INVALID_PTX;
}

int cuModuleUnload(void *module) { IN_CONTEXT; return mock_modules--, dlclose(module); }

int cuModuleGetFunction(Function **function, void *module, const char *name) {
    char symbol[128];
    snprintf(symbol, sizeof symbol, "function_%s", name);
    return (*function = dlsym(module, symbol)) ? 0 : NOT_FOUND;
}

int cuFuncSetAttribute(Function *function, int attribute, int value) {
    int most = mock_capabilities[(int)contexts[depth - 1]] == 90 ? 227 << 10 : 99 << 10;
    return attribute == 8 && value <= most ? function->shared_limit = value, 0 : INVALID_VALUE;
}

int cuTensorMapEncodeTiled(TensorMap *map, int type, unsigned rank, char *address, const uint64_t *sizes,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill) {
    IN_CONTEXT;
    if ((uintptr_t)map % 64 || (uintptr_t)address % 16 || type > 1 || rank != 3) return INVALID_VALUE;
    if (interleave || swizzle != 3 || fill || box[0] << type > 128) return INVALID_VALUE;
    for (int i = 0; i < 3; i++) {
        if (!sizes[i] || sizes[i] > 1ull << 32 || !box[i] || box[i] > 256 || steps[i] != 1) return INVALID_VALUE;
        if (i < 2 && (strides[i] % 16 || strides[i] >= 1ull << 40)) return INVALID_VALUE;
    }
    *map = (TensorMap){address, {sizes[0], sizes[1], sizes[2]}, {strides[0], strides[1]}, {box[0], box[1], box[2]}, 1 << type};
    return 0;
}

int cuLaunchKernelEx(const LaunchConfig *config, Function *function, void **parameters, void **extra) {
    IN_CONTEXT;
    unsigned blocks = config->grid[0], others = config->grid[1] * config->grid[2] * config->block[1] * config->block[2];
    if (!blocks || blocks % function->cluster || others != 1 || extra) return INVALID_VALUE;
    if (config->block[0] != function->threads || config->shared > function->shared_limit) return INVALID_VALUE;
    if (config->count > 1 || (config->count && config->attributes->id != 6)) return INVALID_VALUE;
    mock_launches++, mock_last_stream = config->stream, mock_last_device = contexts[depth - 1], mock_last_blocks = blocks;
    protect_all(PROT_READ | PROT_WRITE);
    ptx_launch(function, parameters, blocks, config->shared, config->count && config->attributes->value);
    protect_all(PROT_NONE);
    return 0;
}

int cuLaunchKernel(Function *function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                   unsigned block_y, unsigned block_z, unsigned shared, void *stream, void **parameters, void **extra) {
    LaunchConfig config = {{blocks, grid_y, grid_z}, {threads, block_y, block_z}, shared, stream};
    return cuLaunchKernelEx(&config, function, parameters, extra);
}
