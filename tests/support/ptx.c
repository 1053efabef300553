/* Runs a GPU kernel's blocks on the CPU. The ptx_* functions define the instructions as the PTX manual does.
 *
 * Threads are coroutines. Each warp runs as far as it can before the next starts, so that a missing barrier shows. An
 * asynchronous copy spoils its destination at once and completes as late as it may.
 */
#undef _FORTIFY_SOURCE /* it refuses a jump between stacks */
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { WARP = 32, MAX_THREADS = 256, STACK = 1 << 17, MAX_COPIES = 1024, MAX_ACCESSES = 1024, MAX_SHARED = 99 << 10 };
typedef union { char *pointer; uint32_t word; int32_t number; float real; } Operand;
typedef struct { char *to; const char *from; int size, valid, group; } Copy;
typedef struct {
    jmp_buf resume;
    enum { READY, IN_WARP, AT_BARRIER, DONE } state;
    const Operand *in; /* of the warp-wide instruction that it waits in */
    Operand *out;
    Copy copies[MAX_COPIES];
    int copy_count, groups, access_count;
    int accesses[MAX_ACCESSES]; /* the 16-byte accesses to shared memory since the last barrier */
} Thread;

_Alignas(128) char shared_memory[MAX_SHARED];
long ptx_faults, ptx_bank_conflicts, ptx_wide_copies;
int ptx_warps_backwards;

static Thread threads[MAX_THREADS], *self;
static char stacks[MAX_THREADS][STACK];
static jmp_buf scheduler;
static int block, shared_bytes;
static void (*body)(void **), **arguments;

#define REQUIRE(condition) ((condition) || (ptx_faults++ < 5 && fprintf(stderr, "ptx.c: not %s\n", #condition), 0))
#define DEFINE(name) void ptx_##name(const Operand *in, Operand *out)

static void pause_as(int state) {
    self->state = state;
    if (!_setjmp(self->resume)) _longjmp(scheduler, 1);
}

static void start(void) {
    pause_as(READY);
    body(arguments);
    pause_as(DONE);
}

/* The lanes of a warp, for the last of them to arrive; NULL for the others, once that one has done the work. */
static Thread *gather(const Operand *in, Operand *out) {
    self->in = in, self->out = out;
    if ((self - threads) % WARP < WARP - 1) return pause_as(IN_WARP), NULL;
    Thread *warp = self - (WARP - 1);
    if (warp->state == READY) pause_as(READY); /* it ran on from the previous instruction */
    for (int lane = 0; lane < WARP - 1; lane++)
        if (!REQUIRE(warp[lane].state == IN_WARP)) abort();
        else warp[lane].state = READY;
    return warp;
}

/* Eight neighbouring lanes are served together, unless two want different chunks from the same banks. */
static void count_conflicts(int thread_count) {
    for (Thread *eight = threads; eight < threads + thread_count; eight += 8) {
        for (int i = 0; i < eight->access_count; i++)
            for (int a = 0; a < 8; a++)
                for (int b = 0; b < a && i < eight[a].access_count; b++) {
                    int apart = eight[a].accesses[i] - eight[b].accesses[i];
                    ptx_bank_conflicts += apart && apart % 128 == 0;
                }
        for (int a = 0; a < 8; a++) eight[a].access_count = 0;
    }
}

static void run_warp(Thread *warp) {
    for (volatile int moved = 1; moved;) {
        moved = 0;
        for (self = warp; self < warp + WARP; self++)
            if (self->state == READY && (moved = 1, !_setjmp(scheduler))) _longjmp(self->resume, 1);
    }
}

void ptx_launch(void (*kernel)(void **), void **parameters, int blocks, int thread_count, int shared) {
    body = kernel, arguments = parameters, shared_bytes = shared;
    for (block = 0; block < blocks; block++) {
        memset(shared_memory, 0xFF, shared);
        for (self = threads; self < threads + thread_count; self++) {
            ucontext_t context;
            getcontext(&context);
            context.uc_stack = (stack_t){.ss_sp = stacks[self - threads], .ss_size = STACK};
            makecontext(&context, start, 0);
            self->copy_count = self->groups = self->access_count = 0;
            if (!_setjmp(scheduler)) setcontext(&context);
        }
        while (threads->state != DONE) {
            for (int first = 0; first < thread_count; first += WARP)
                run_warp(threads + (ptx_warps_backwards ? thread_count - WARP - first : first));
            count_conflicts(thread_count);
            int state = threads->state;
            for (Thread *thread = threads; thread < threads + thread_count; thread++) {
                if (!REQUIRE(thread->state == state && state != IN_WARP)) abort();
                if (state == AT_BARRIER) thread->state = READY;
                else REQUIRE(!thread->copy_count);
            }
        }
    }
}

/* Called before every plain load and store, with the alignment that the instruction assumes. */
void ptx_access(char *address, int size) { REQUIRE((uintptr_t)address % size == 0); }

void ptx_shared_access(char *address, int size) {
    long offset = address - shared_memory;
    if (!REQUIRE(offset >= 0 && offset + size <= shared_bytes && offset % size == 0)) abort();
    if (size == 16 && self->access_count < MAX_ACCESSES) self->accesses[self->access_count++] = offset;
}

DEFINE(read_ptx_sreg_tid_x) { out->number = self - threads; }
DEFINE(read_ptx_sreg_ctaid_x) { out->number = block; }
DEFINE(barrier_cta_sync_aligned_all) { pause_as(AT_BARRIER); }

DEFINE(prmt) {
    uint64_t bytes = in[0].word | (uint64_t)in[1].word << 32;
    REQUIRE(!(in[2].word & 0x8888)); /* that bit would replicate a sign */
    out->word = 0;
    for (int i = 0; i < 4; i++) out->word |= (bytes >> 8 * (in[2].word >> 4 * i & 7) & 0xFF) << 8 * i;
}

static void copy_async(const Operand *in, int size) {
    ptx_shared_access(in[0].pointer, size);
    ptx_access(in[1].pointer, size);
    if (!REQUIRE(in[2].word <= (unsigned)size && self->copy_count < MAX_COPIES)) abort();
    memset(in[0].pointer, 0xFF, size);
    self->copies[self->copy_count++] = (Copy){in[0].pointer, in[1].pointer, size, in[2].word, self->groups};
}

DEFINE(cp_async_ca_shared_global_4_s) { copy_async(in, 4); }
DEFINE(cp_async_cg_shared_global_16_s) { copy_async(in, 16), ptx_wide_copies++; }
DEFINE(cp_async_commit_group) { self->groups++; }

DEFINE(cp_async_wait_group) {
    int left = 0;
    for (Copy *copy = self->copies; copy < self->copies + self->copy_count; copy++) {
        if (copy->group >= self->groups - in->number) self->copies[left++] = *copy;
        else if (memset(copy->to, 0, copy->size) && copy->valid) memcpy(copy->to, copy->from, copy->valid);
    }
    self->copy_count = left;
}

/* Lanes 8j to 8j + 7 give the rows of matrix j. Four consecutive lanes receive a row, or with .trans a column. */
static void load_matrices(const Operand *in, Operand *out, int transposed) {
    ptx_shared_access(in->pointer, 16);
    Thread *warp = gather(in, out);
    for (int lane = 0; warp && lane < WARP; lane++)
        for (int i = 0; i < 8; i++) {
            int matrix = i / 2, row = lane / 4, column = lane % 4 * 2 + i % 2;
            const char *line = warp[8 * matrix + (transposed ? column : row)].in->pointer;
            memcpy((char *)warp[lane].out + 2 * i, line + 2 * (transposed ? row : column), 2);
        }
}

DEFINE(ldmatrix_sync_aligned_m8n8_x4_b16_p3) { load_matrices(in, out, 0); }
DEFINE(ldmatrix_sync_aligned_m8n8_x4_trans_b16_p3) { load_matrices(in, out, 1); }

typedef float Decode(uint32_t bits);
static float s8(uint32_t bits) { return (int8_t)bits; }
static float u8(uint32_t bits) { return (uint8_t)bits; }
static float bf16(uint32_t bits) { return (Operand){.word = bits << 16}.real; }
static float f16(uint32_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float magnitude = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    if (exponent == 31) magnitude = fraction ? NAN : INFINITY;
    return bits & 0x8000 ? -magnitude : magnitude;
}

/* mma.m16n8k16 with two elements to a register, or mma.m16n8k32 with four. The operands are a0-a3, b0, b1 and c0-c3. */
static inline void multiply(const Operand *in, Operand *out, int each, Decode *decode_a, Decode *decode_b) {
    Thread *warp = gather(in, out);
    if (!warp) return;
    float a[16][32], b[8][32]; /* 32 products of bytes are exact in a float */
    for (int lane = 0; lane < WARP; lane++) {
        int group = lane >> 2, in_group = lane % 4;
        for (int i = 0; i < 4 * each; i++) {
            int row = group + (i / each % 2 ? 8 : 0);
            int column = in_group * each + i % each + (i >= 2 * each ? 4 * each : 0);
            a[row][column] = decode_a(warp[lane].in[i / each].word >> 32 / each * (i % each));
        }
        for (int i = 0; i < 2 * each; i++) {
            int row = in_group * each + i % each + (i >= each ? 4 * each : 0);
            b[group][row] = decode_b(warp[lane].in[4 + i / each].word >> 32 / each * (i % each));
        }
    }
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < 4; i++) {
            int row = (lane >> 2) + (i >= 2 ? 8 : 0), column = lane % 4 * 2 + (i & 1);
            float sum = 0;
            for (int k = 0; k < 8 * each; k++) sum += a[row][k] * b[column][k];
            Operand d = warp[lane].in[6 + i];
            if (each == 4) d.word += (int32_t)sum;
            else d.real += sum;
            memcpy((char *)warp[lane].out + 4 * i, &d, 4);
        }
}

DEFINE(mma_m16n8k16_row_col_bf16) { multiply(in, out, 2, bf16, bf16); }
DEFINE(mma_m16n8k16_row_col_f32_f32) { multiply(in, out, 2, f16, f16); }
DEFINE(mma_m16n8k32_row_col_s8) { multiply(in, out, 4, s8, s8); }
DEFINE(mma_m16n8k32_row_col_u8) { multiply(in, out, 4, u8, u8); }
DEFINE(mma_m16n8k32_row_col_s8_u8) { multiply(in, out, 4, s8, u8); }
DEFINE(mma_m16n8k32_row_col_u8_s8) { multiply(in, out, 4, u8, s8); }
