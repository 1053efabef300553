/* Prints MiniLM's embedding of a sentence, which is given as token ids. The model is the `onnx/model.onnx` of
 * sentence-transformers/all-MiniLM-L6-v2.
 *
 *     kernelgen build minilm.onnx --target avx2,avx512 --prefix minilm
 *     cc -O2 -pthread -I. embed.c minilm.o -o embed && ./embed minilm.kgm 101 7592 2088 102
 */
#include <stdio.h>
#include <stdlib.h>

#include "minilm.h"

static void check(int32_t status, const minilm_context *context) {
    if (status == KERNELGEN_OK) return;
    fprintf(stderr, "embed: %s\n", minilm_message(context, status));
    exit(1);
}

int main(int count, char **arguments) {
    if (count < 3) {
        fputs("usage: embed WEIGHTS TOKEN...\n", stderr);
        return 2;
    }
    int64_t length = count - 2;
    int64_t ids[length], mask[length], types[length];
    for (int64_t i = 0; i < length; i++) {
        ids[i] = atoll(arguments[2 + i]);
        mask[i] = 1;
        types[i] = 0;
    }

    /* Load the model once, and open a context for each thread that makes calls. */
    minilm_model *model;
    minilm_context *context;
    check(minilm_load(&model, arguments[1], NULL), NULL);
    check(minilm_open(&context, model), NULL);

    kernelgen_tensor_t outputs[minilm_OUTPUTS], inputs[minilm_INPUTS] = {
        [minilm_INPUT_input_ids] = {ids, 2, {1, length}},
        [minilm_INPUT_attention_mask] = {mask, 2, {1, length}},
        [minilm_INPUT_token_type_ids] = {types, 2, {1, length}},
    };
    check(minilm_run(context, inputs, outputs, NULL, 0), context);

    const float *states = outputs[minilm_OUTPUT_last_hidden_state].data;
    int64_t width = outputs[minilm_OUTPUT_last_hidden_state].shape[2];
    for (int64_t j = 0; j < width; j++) {
        float sum = 0;
        for (int64_t i = 0; i < length; i++) sum += states[i * width + j];
        printf("%.6f\n", sum / length);
    }

    minilm_close(context);
    minilm_unload(model);
    return 0;
}
