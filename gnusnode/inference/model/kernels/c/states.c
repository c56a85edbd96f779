// A library of its own, for any CPU. llama.cpp asks its hook about each node of a pass, which are
// too many to take Python's lock for. This passes on only the one that holds the hidden states.
#include <stdbool.h>
#include <string.h>

#include "ggml_abi.h"
#include "library.h"

const int kernels_version = KERNELS_VERSION;

typedef bool Hook(Tensor *node, bool asking, void *data);

EXPORT bool states_filter(Tensor *node, bool asking, Hook *hook) {
    return !strcmp(node->name, "result_norm") && hook(node, asking, NULL);
}
