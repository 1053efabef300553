/* A linear layer with a ReLU and a residual, from C: first on one thread, then under OpenMP.
 *
 *     kernelgen build layer.json --target avx2 --prefix layer -o layer.o -o layer.h
 *     cc -O2 -fopenmp -I. main.c layer.o -o layer && ./layer
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "layer.h"

enum { M = 100, N = 256, K = 128, PARTS = 4 };

static float src[M][K], weights[N][K], bias[N], residual[M][N], dst[M][N], again[M][N];

/* Scratch and packed data are aligned to 64 bytes. */
static char *allocate(int64_t size) {
    char *memory = aligned_alloc(64, (size / 64 + 1) * 64);
    if (!memory) {
        perror("aligned_alloc");
        exit(1);
    }
    return memory;
}

/* Small whole numbers, so that the check below can be exact. */
static float random_value(void) { return rand() % 7 - 3; }

static int count_errors(void) {
    int errors = 0;
    for (int i = 0; i < M; i++)
        for (int j = 0; j < N; j++) {
            float sum = bias[j];
            for (int k = 0; k < K; k++) sum += src[i][k] * weights[j][k];
            float expected = (sum > 0 ? sum : 0) + residual[i][j];
            if (dst[i][j] != expected) errors++;
        }
    return errors;
}

int main(void) {
    if (!layer_supported()) {
        fprintf(stderr, "this CPU cannot run %s code\n", layer_TARGET);
        return 2;
    }
    for (int j = 0; j < N; j++) {
        bias[j] = random_value();
        for (int k = 0; k < K; k++) weights[j][k] = random_value();
    }
    for (int i = 0; i < M; i++) {
        for (int k = 0; k < K; k++) src[i][k] = random_value();
        for (int j = 0; j < N; j++) residual[i][j] = random_value();
    }

    /* Once: repack the const arguments. */
    layer_args args = {.weights = &weights[0][0]};
    char *packed = allocate(layer_packed_size(&args));
    layer_pack(&args, packed);
    args.packed = packed;

    /* For each call: the other arguments, a plan, and scratch. */
    args.src = &src[0][0];
    args.bias = bias;
    args.arg_residual = &residual[0][0];
    args.dst = &dst[0][0];
    args.m = M;
    kernelgen_plan_t plan;
    if (layer_plan(&args, &plan) != 0) return 1;
    char *scratch = allocate(plan.shared_bytes + PARTS * plan.thread_bytes);
    layer_call(&args, scratch);

    /* The same call on several threads. The end of the parallel loop is the barrier between phases. */
    args.dst = &again[0][0];
    for (int64_t phase = 0; phase < plan.phases; phase++) {
        int64_t tasks = layer_tasks(&args, phase);
#pragma omp parallel for
        for (int part = 0; part < PARTS; part++) {
            char *own = scratch + plan.shared_bytes + part * plan.thread_bytes;
            layer_run(&args, phase, tasks * part / PARTS, tasks * (part + 1) / PARTS, scratch, own);
        }
    }

    int errors = count_errors();
    int same = memcmp(dst, again, sizeof dst) == 0;
    printf("%d errors; the threaded result is %s\n", errors, same ? "identical" : "different");
    free(scratch);
    free(packed);
    return errors || !same;
}
