// Attention over a half-precision KV cache.
#pragma once
#include "visible.h"

// Vector `head` of row or cell `index` is at data + index * stride + head * head_stride.
typedef struct {
    char *data;
    size_t stride, head_stride;
} Heads;

typedef struct {
    Heads queries, keys, values, out;
    int first_row, rows;       // those that this pass needs
    int kv_heads, group;       // `group` query heads share a key and a value
    int key_size, value_size;  // multiples of HEAD_STEP
    int threads;               // only decides how the work is cut up
    float scale;
    const Visible *visible;
} Attention;

enum { HEAD_STEP = 32 };

int attention_tasks(const Attention *a);
void attend(const Attention *a, int task);
