/* Runs a GPU kernel's blocks on the CPU. The ptx_* functions define the instructions as the PTX manual does.
 *
 * Threads are coroutines. Each warp runs as far as it can before the next starts, so that a missing barrier shows. An
 * asynchronous copy spoils its destination at once and completes as late as it may.
 */
#include "ptx.h"

#include <math.h>
#include <ucontext.h>

enum { STACK = 1 << 18 };

char (*ptx_shared)[SHARED_SPACE];
long ptx_faults, ptx_bank_conflicts, ptx_wide_copies;
int ptx_warps_backwards;
Thread *self;

static Thread threads[MAX_CLUSTER * MAX_THREADS];
static char stacks[MAX_CLUSTER * MAX_THREADS][STACK];
static jmp_buf scheduler;
static int first_block, block_count, shared_bytes;
static void (*body)(void **), **arguments;

#define DEFINE(name) void ptx_##name(const Operand *in, Operand *out)

void pause_as(int state) {
    self->state = state;
    if (!_setjmp(self->resume)) _longjmp(scheduler, 1);
}

static void start(void) {
    pause_as(READY);
    body(arguments);
    pause_as(DONE);
}

/* The lanes of a warp, for the last of them to arrive; NULL for the others, once that one has done the work. */
Thread *gather(const Operand *in, Operand *out) {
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

/* Lets these threads go on, if all of them are in that state. */
static int release(Thread *first, int count, int state) {
    for (int i = 0; i < count; i++)
        if (first[i].state != state) return 0;
    for (int i = 0; i < count; i++) first[i].state = READY;
    return 1;
}

/* Once every warp has run as far as it can: whether some thread can go on. */
static int wake(int block_size, int count) {
    int woken = release(threads, count, AT_CLUSTER_BARRIER);
    for (int first = 0; first < count; first += block_size) woken |= release(threads + first, block_size, AT_BARRIER);
    while (!woken && !(woken = phases_ended()))
        if (!finish_a_box()) return 0;
    for (int i = 0; i < count; i++) release(threads + i, 1, AWAITING_PHASE);
    return 1;
}

void ptx_launch(const Function *function, void **parameters, int blocks, int shared, int is_early) {
    const int count = function->threads * function->cluster;
    if (!ptx_shared) ptx_shared = aligned_alloc(SHARED_SPACE, MAX_CLUSTER * SHARED_SPACE);
    body = function->kernel, arguments = parameters, shared_bytes = shared, block_count = blocks;
    for (first_block = 0; first_block < blocks; first_block += function->cluster) {
        for (int rank = 0; rank < function->cluster; rank++) memset(ptx_shared[rank], 0xFF, shared);
        for (self = threads; self < threads + count; self++) {
            ucontext_t context;
            getcontext(&context);
            context.uc_stack = (stack_t){.ss_sp = stacks[self - threads], .ss_size = STACK};
            makecontext(&context, start, 0);
            self->rank = (self - threads) / function->threads, self->id = (self - threads) % function->threads;
            self->copy_count = self->groups = self->access_count = 0, self->may_be_early = is_early;
            if (!_setjmp(scheduler)) setcontext(&context);
        }
        do {
            for (int first = 0; first < count; first += WARP)
                run_warp(threads + (ptx_warps_backwards ? count - WARP - first : first));
            count_conflicts(count);
        } while (wake(function->threads, count));
        for (Thread *thread = threads; thread < threads + count; thread++) {
            if (!REQUIRE(thread->state == DONE)) abort(); /* a deadlock */
            REQUIRE(!thread->copy_count);
        }
    }
}

char *ptx_shared_at(int offset) { return ptx_shared[self->rank] + offset; }

/* Called before every plain load and store, with the alignment that the instruction assumes. */
void ptx_access(char *address, int size) { REQUIRE((uintptr_t)address % size == 0); }

void ptx_shared_access(char *address, int size) {
    long offset = address - ptx_shared[self->rank];
    if (!REQUIRE(offset >= 0 && offset + size <= shared_bytes && offset % size == 0)) abort();
    if (size == 16 && self->access_count < MAX_ACCESSES) self->accesses[self->access_count++] = offset;
}

DEFINE(read_ptx_sreg_tid_x) { out->number = self->id; }
DEFINE(read_ptx_sreg_ctaid_x) { out->number = first_block + self->rank; }
DEFINE(read_ptx_sreg_nctaid_x) { out->number = block_count; }
DEFINE(bar_warp_sync) { gather(in, out); }
DEFINE(barrier_cta_sync_aligned_all) { pause_as(AT_BARRIER); }

DEFINE(shfl_sync_idx_i32) {
    Thread *warp = gather(in, out);
    for (int lane = 0; warp && lane < WARP; lane++) warp[lane].out->word = warp[warp[lane].in[2].word].in[1].word;
}

DEFINE(prmt) {
    uint64_t bytes = in[0].word | (uint64_t)in[1].word << 32;
    REQUIRE(!(in[2].word & 0x8888)); /* that bit would replicate a sign */
    out->word = 0;
    for (int i = 0; i < 4; i++) out->word |= (bytes >> 8 * (in[2].word >> 4 * i & 7) & 0xFF) << 8 * i;
}

static void copy_async(const Operand *in, int size) {
    ptx_shared_access(in[0].pointer, size);
    ptx_access(in[1].pointer, size);
    REQUIRE(!self->may_be_early);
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

float s8(uint32_t bits) { return (int8_t)bits; }
float u8(uint32_t bits) { return (uint8_t)bits; }
float bf16(uint32_t bits) { return (Operand){.word = bits << 16}.real; }
float f16(uint32_t bits) {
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

/* LLVM calls this for `cvt.rn.bf16.f32`, and takes the result from the low half of a float's register. */
float __truncsfbf2(float x) {
    uint32_t bits = (Operand){.real = x}.word;
    return (Operand){.word = isnan(x) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16}.real;
}
