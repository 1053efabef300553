/* The worker of shipping.py in C: it answers each row of token ids on its input with the model's output. */
#include <stdio.h>

#include "model.h"

static int fail(const model_context *context, int32_t status) {
    fprintf(stderr, "%s\n", model_message(context, status));
    return 1;
}

int main(int count, char **arguments) {
    kernelgen_options_t options = {.threads = 1};
    model_model *model;
    model_context *context;
    int32_t status = model_load(&model, count > 1 ? arguments[1] : NULL, &options);
    if (status || (status = model_open(&context, model))) return fail(NULL, status);

    int64_t ids[TOKENS], mask[TOKENS];
    for (int i = 0; i < TOKENS; i++) mask[i] = 1;
    kernelgen_tensor_t outputs[model_OUTPUTS], inputs[model_INPUTS] = {
        [model_INPUT_input_ids] = {ids, 2, {1, TOKENS}},
        [model_INPUT_attention_mask] = {mask, 2, {1, TOKENS}},
    };
    while (fread(ids, sizeof ids, 1, stdin)) {
        if ((status = model_run(context, inputs, outputs, NULL, 0))) return fail(context, status);
        fwrite(outputs[0].data, sizeof(float), TOKENS * outputs[0].shape[2], stdout);
        fflush(stdout);
    }
    return 0;
}
