// What a matrix is multiplied with: its input, quantised in blocks.
#pragma once
#include <stdint.h>

enum { BLOCK = 32 };

// Each q[2i] and q[2i + 1] sum to at most 128 in size. That costs a third of a bit, and lets AVX2
// multiply them with unsigned weights, and add up a block of narrow ones, in 16 bits.
typedef struct {
    _Alignas(16) int8_t q[BLOCK];
    float scale;
    float bias;        // -128 * scale * sum(q): takes out the offset that makes weights unsigned
    float first_bias;  // the same for the first half alone
    int32_t offset;    // 128 * sum(q)
} Activation;
