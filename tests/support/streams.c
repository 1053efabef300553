/* Runs a decoder of streamed.py, whose prefix is `net`, through every function of its streams, and prints the logits.
 * The text is 7 i mod 40. */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "net.h"

static net_context *context;
static int64_t ids[2000], ones[2000];
static float sound[5 * 32];

static int32_t run(net_stream *stream, const int64_t *tokens, int64_t count) {
    kernelgen_tensor_t outputs[net_OUTPUTS], inputs[net_INPUTS] = {[net_INPUT_ids] = {tokens, 2, {1, count}}};
#ifdef MERGED
    inputs[net_INPUT_sound] = (kernelgen_tensor_t){sound, 3, {1, 5, 32}};
#else
    inputs[net_INPUT_mask] = (kernelgen_tensor_t){ones, 2, {1, tokens ? net_stream_length(stream) + count : count}};
#endif
    int32_t status = net_stream_run(context, stream, inputs, outputs);
    if (status) return status;
    assert(!outputs[net_OUTPUT_keys].data && outputs[net_OUTPUT_keys].shape[2] == net_stream_length(stream));
    fwrite(outputs[net_OUTPUT_logits].data, sizeof(float), 40, stdout);
    return 0;
}

static void go_to(net_stream *stream, int64_t end) {
    int64_t length = net_stream_length(stream);
    assert(!run(stream, ids + length, end - length));
}

int main(int count, char **arguments) {
    net_model *model, *other_model;
    net_stream *stream, *fork, *foreign;
    const int64_t wrong = 40;
    for (int i = 0; i < 2000; i++) ids[i] = 7 * i % 40, ones[i] = 1;
    assert(count == 2 && fread(sound, sizeof sound, 1, stdin));
    assert(!net_load(&model, arguments[1], NULL) && !net_open(&context, model) && !net_stream_create(&stream, model));

    assert(run(stream, &wrong, 1) == KERNELGEN_BAD_INPUT && !net_stream_length(stream));
    assert(!net_stream_fork(&fork, stream));
    go_to(fork, 2);
    net_stream_free(fork);
    go_to(stream, 9);
    assert(run(stream, &wrong, 1) == KERNELGEN_BAD_INPUT && strstr(net_message(context, KERNELGEN_BAD_INPUT), "range"));
    assert(run(stream, NULL, 1) == KERNELGEN_BAD_INPUT);
    go_to(stream, 10);
    assert(!net_stream_fork(&fork, stream) && !net_stream_truncate(stream, 3) && !run(stream, ids + 20, 4));
    net_stream_free(stream);
    go_to(fork, 300);
    go_to(fork, 301);
    assert(!net_stream_truncate(fork, 0));
    go_to(fork, 5);
    net_stream_reset(fork);
    go_to(fork, 1);

    assert(net_stream_truncate(fork, 2) == KERNELGEN_BAD_ARGUMENT && net_stream_truncate(fork, -1) && net_stream_truncate(NULL, 0));
    assert(net_stream_fork(&stream, NULL) == KERNELGEN_BAD_ARGUMENT && !stream && net_stream_create(&stream, NULL));
    assert(!net_load(&other_model, arguments[1], NULL) && !net_stream_create(&foreign, other_model));
    assert(run(foreign, ids, 1) == KERNELGEN_BAD_ARGUMENT && run(NULL, ids, 1) == KERNELGEN_BAD_ARGUMENT);
    net_stream_free(foreign), net_stream_free(fork), net_stream_free(NULL);
    net_close(context);
    net_unload(model), net_unload(other_model);
    return 0;
}
