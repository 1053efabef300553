/* What ptx.c, hopper.c and cuda.c share. */
#undef _FORTIFY_SOURCE /* it refuses a jump between stacks */
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WARP = 32, MAX_THREADS = 384, MAX_CLUSTER = 2, MAX_COPIES = 1024, MAX_ACCESSES = 1024 };
enum { SHARED_SPACE = 1 << 18 }; /* a block's shared memory starts at a multiple, so an address's low bits are its offset */

typedef union { char *pointer; uint64_t bits; uint32_t word; int32_t number; float real; } Operand;
typedef struct { char *to; const char *from; int size, valid, group; } Copy;
typedef struct {
    jmp_buf resume;
    enum { READY, IN_WARP, AT_BARRIER, AT_CLUSTER_BARRIER, AWAITING_PHASE, DONE } state;
    int rank, id;      /* of its block in the cluster, and in that block */
    int may_be_early;  /* earlier kernels may still be running */
    const Operand *in; /* of the warp-wide instruction that it waits in */
    Operand *out;
    Copy copies[MAX_COPIES];
    int copy_count, groups, access_count;
    int accesses[MAX_ACCESSES]; /* the 16-byte accesses to shared memory since the last barrier */
} Thread;

typedef struct { void (*kernel)(void **); int threads, cluster, shared_limit; } Function;
typedef struct { char *address; uint64_t sizes[3], strides[2]; uint32_t box[3], item_bytes; } TensorMap;
typedef float Decode(uint32_t bits);

extern char (*ptx_shared)[SHARED_SPACE]; /* of each block in the cluster */
extern long ptx_faults;
extern Thread *self;

#define REQUIRE(condition) ((condition) || (ptx_faults++ < 5 && fprintf(stderr, "PTX: not %s\n", #condition), 0))

void ptx_launch(const Function *function, void **parameters, int blocks, int shared, int is_early);
void ptx_shared_access(char *address, int size);
void pause_as(int state);
Thread *gather(const Operand *in, Operand *out);
Decode s8, u8, bf16, f16;

int finish_a_box(void);
int phases_ended(void);
