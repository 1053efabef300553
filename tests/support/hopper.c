/* The inline PTX of sm_90a, as the PTX manual defines it.
 *
 * A bulk copy spoils its destination at once, and completes only when no thread can go on without it. A wgmma reads
 * shared memory only when its group is waited for. So a stage that is read too early or refilled too early shows.
 */
#include "ptx.h"

enum { MAX_BOXES = 256, MAX_PRODUCTS = 16, LINE = 128 };
typedef struct { int32_t bytes; uint8_t arrivals, missing, phase; } Barrier; /* in its 8 bytes of shared memory */
typedef struct { char *shared; uint32_t to, barrier; TensorMap map; int32_t corner[3]; } Box;
typedef struct { const char *text; uint64_t a, b; int group; } Product;
typedef struct { Product products[MAX_PRODUCTS]; int count, groups; } Warp;

long ptx_boxes;
static Box boxes[MAX_BOXES];
static int box_count, ended;
static Warp warps[MAX_CLUSTER][MAX_THREADS / WARP];

static uint32_t offset_of(uint32_t address) { return address % SHARED_SPACE; }
static uint32_t swizzled(uint32_t offset) { return offset ^ (offset >> 7 & 7) << 4; }
static int starts(const char *text, const char *name) { return !strncmp(text, name, strlen(name)); }

static Barrier *barrier_at(int rank, uint32_t address) {
    ptx_shared_access(ptx_shared[self->rank] + offset_of(address), 8);
    return (Barrier *)(ptx_shared[rank] + offset_of(address));
}

static void update(Barrier *barrier, int arrivals, int bytes) {
    if (!REQUIRE(barrier->missing >= arrivals && barrier->phase <= 1)) abort();
    barrier->missing -= arrivals, barrier->bytes += bytes;
    if (!barrier->missing && !barrier->bytes) barrier->missing = barrier->arrivals, barrier->phase ^= 1, ended = 1;
}

/* Whether any phase has ended since the last call. */
int phases_ended(void) {
    int result = ended;
    ended = 0;
    return result;
}

static void start_box(const Operand *in, int rank) {
    Box box = {ptx_shared[rank], offset_of(in[0].word), offset_of(in[5].word), *(TensorMap *)in[1].pointer,
               {in[2].number, in[3].number, in[4].number}};
    int size = box.map.box[1] * LINE;
    REQUIRE(!self->may_be_early && box.to % 1024 == 0 && box.map.box[0] * box.map.item_bytes == LINE);
    ptx_shared_access(ptx_shared[self->rank] + box.to + size - 1, 1);
    if (!REQUIRE(box_count < MAX_BOXES)) abort();
    memset(box.shared + box.to, 0xFF, size);
    boxes[box_count++] = box, ptx_boxes++;
}

/* Completes the oldest copy, if there is one. */
int finish_a_box(void) {
    if (!box_count) return 0;
    Box box = boxes[0];
    memmove(boxes, boxes + 1, --box_count * sizeof box);
    const TensorMap *map = &box.map;
    for (uint32_t line = 0; line < map->box[1]; line++)
        for (uint32_t i = 0; i < map->box[0]; i++) {
            uint64_t x = box.corner[0] + i, y = box.corner[1] + line, z = box.corner[2];
            char *to = box.shared + swizzled(box.to + line * LINE + i * map->item_bytes);
            const char *from = map->address + x * map->item_bytes + y * map->strides[0] + z * map->strides[1];
            if (x < map->sizes[0] && y < map->sizes[1] && z < map->sizes[2]) memcpy(to, from, map->item_bytes);
            else memset(to, 0, map->item_bytes);
        }
    update((Barrier *)(box.shared + box.barrier), 0, -(int)map->box[1] * LINE);
    return 1;
}

/* The element of a row or column `i` of the matrix that a descriptor names, in a layout with 128-byte swizzling. */
static uint32_t element(uint64_t descriptor, int transposed, int size, int i, int k) {
    uint32_t start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4;
    uint32_t stride = (descriptor >> 32 & 0x3FFF) << 4, bits = 0;
    uint32_t offset = transposed ? i / 64 * leading + k / 8 * stride + k % 8 * LINE + i % 64 * size
                                 : i / 8 * stride + i % 8 * LINE + k * size;
    REQUIRE(descriptor >> 62 == 1);
    memcpy(&bits, ptx_shared[self->rank] + swizzled(start + offset), size);
    return bits;
}

static Decode *decoder(const char *type) { return type[0] == 'b' ? bf16 : type[0] == 'f' ? f16 : type[0] == 's' ? s8 : u8; }

static void multiply(const Product *product, Thread *warp) {
    int n, depth, transposed[2] = {0, 0};
    char types[3][8];
    sscanf(product->text, "wgmma.mma_async.sync.aligned.m64n%dk%d.%7[^.].%7[^.].%7s", &n, &depth, types[0], types[1], types[2]);
    int size = 32 / depth;
    if (size == 2) sscanf(strchr(product->text, ';') - 4, "%d, %d", transposed, transposed + 1);
    static float a[16][32], b[256][32];
    for (int k = 0; k < depth; k++) {
        int first = warp->id / WARP % 4 * 16;
        for (int i = 0; i < 16; i++) a[i][k] = decoder(types[1])(element(product->a, transposed[0], size, first + i, k));
        for (int j = 0; j < n; j++) b[j][k] = decoder(types[2])(element(product->b, transposed[1], size, j, k));
    }
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < n / 2; i++) {
            int row = lane / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
            float sum = 0;
            for (int k = 0; k < depth; k++) sum += a[row][k] * b[column][k];
            if (size == 1) ((uint32_t *)warp[lane].out)[i] += (int32_t)sum;
            else ((float *)warp[lane].out)[i] += sum;
        }
}

/* The sums are the last operands of each instruction that has any, and its results. */
static void warpgroup_instruction(const char *text, const Operand *in, int count, Operand *out, int results) {
    for (int i = 0; i < results; i++) ((uint32_t *)out)[i] = in[count - results + i].word;
    Thread *lanes = gather(in, out);
    if (!lanes) return;
    Warp *warp = &warps[self->rank][self->id / WARP];
    if (starts(text, "wgmma.mma_async")) {
        if (!REQUIRE(warp->count < MAX_PRODUCTS)) abort();
        warp->products[warp->count++] = (Product){text, in[0].bits, in[1].bits, warp->groups};
    } else if (starts(text, "wgmma.commit_group")) warp->groups++;
    else if (starts(text, "wgmma.wait_group")) {
        int pending = atoi(strchr(text, ' ')), left = 0;
        for (Product *product = warp->products; product < warp->products + warp->count; product++)
            if (product->group >= warp->groups - pending) warp->products[left++] = *product;
            else multiply(product, lanes);
        warp->count = left;
    }
}

void ptx_asm(const char *text, const Operand *in, int count, Operand *out, int results) {
    if (starts(text, "wgmma.")) warpgroup_instruction(text, in, count, out, results);
    else if (starts(text, "mbarrier.init")) *barrier_at(self->rank, in[0].word) = (Barrier){0, in[1].word, in[1].word, 0};
    else if (starts(text, "mbarrier.arrive.expect_tx")) update(barrier_at(self->rank, in[0].word), 1, in[1].number);
    else if (starts(text, "mbarrier.arrive.shared::cta")) update(barrier_at(self->rank, in[0].word), 1, 0);
    else if (starts(text, "mapa.")) out->word = offset_of(in[0].word) + in[1].word * SHARED_SPACE;
    else if (starts(text, "mbarrier.arrive.shared::cluster")) update(barrier_at(in->word / SHARED_SPACE, in->word), 1, 0);
    else if (strstr(text, "mbarrier.try_wait.parity")) {
        while (barrier_at(self->rank, in[0].word)->phase == in[1].word) pause_as(AWAITING_PHASE);
    } else if (starts(text, "cp.async.bulk.tensor.3d")) {
        int mask = strstr(text, ".multicast") ? (uint16_t)in[6].word : 1 << self->rank;
        for (int rank = 0; rank < MAX_CLUSTER; rank++)
            if (mask >> rank & 1) start_box(in, rank);
    } else if (starts(text, "barrier.cluster.wait")) pause_as(AT_CLUSTER_BARRIER);
    else if (starts(text, "griddepcontrol.wait")) self->may_be_early = 0;
    else
        REQUIRE(starts(text, "barrier.cluster.arrive") || starts(text, "griddepcontrol.launch") ||
                starts(text, "fence.") || starts(text, "prefetch.") || starts(text, "setmaxnreg."));
}
