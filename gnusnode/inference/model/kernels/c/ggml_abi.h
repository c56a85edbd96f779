// The little of ggml's ABI that the kernels use, so that building them needs no llama.cpp.
// A test compares every line with the installed headers.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum {
    TYPE_F32 = 0,
    TYPE_F16 = 1,
    TYPE_Q4_0 = 2,
    TYPE_Q4_1 = 3,
    TYPE_Q5_0 = 6,
    TYPE_Q5_1 = 7,
    TYPE_Q8_0 = 8,
    TYPE_Q4_K = 12,
    TYPE_Q5_K = 13,
    TYPE_Q6_K = 14,
    TYPE_I32 = 26,
    TYPE_I64 = 27,
};

enum {
    OP_NONE = 0,
    OP_ADD = 2,
    OP_MUL = 6,
    OP_RMS_NORM = 24,
    OP_MUL_MAT = 28,
    OP_MUL_MAT_ID = 29,
    OP_SCALE = 31,
    OP_RESHAPE = 35,
    OP_VIEW = 36,
    OP_PERMUTE = 37,
    OP_TRANSPOSE = 38,
    OP_GET_ROWS = 39,
    OP_SET_ROWS = 41,
    OP_ROPE = 45,
    OP_FLASH_ATTN_EXT = 71,
    OP_CUSTOM = 93,
    OP_GLU = 98,
};

enum { GLU_OP_SWIGLU = 2, ROPE_TYPE_NORMAL = 0, ROPE_TYPE_NEOX = 2, TENSOR_FLAG_COMPUTE = 16 };

typedef struct Tensor {
    int32_t type;
    void *buffer;
    int64_t ne[4];  // elements along each dimension
    size_t nb[4];   // bytes between them
    int32_t op;
    int32_t op_params[16];
    int32_t flags;
    struct Tensor *src[10];
    struct Tensor *view_src;
    size_t view_offs;
    void *data;
    char name[64];
    void *extra;
    char padding[8];
} Tensor;

// The `op_params` of a custom node. Every thread of the pass calls `run`.
typedef struct {
    void (*run)(Tensor *node, int thread, int threads, void *data);
    int tasks;  // -1 for all threads
    void *data;
} CustomOp;
