// LoRA adapters: a row that has one gets W x + scale * B (A x) in place of W x.
//
// A is a packed matrix, which meets the same quantised activations as W. Its product, `reduced`,
// stays in floats. B is in half floats, and is added while W's results are still in the cache.
#pragma once
#include "matrix.h"

enum {
    MAX_LORA_RANK = 256,
    // The extra line puts neighbouring rows into different sets of the cache.
    REDUCED_STRIDE = MAX_LORA_RANK + CACHE_LINE / sizeof(float),
    STRIP = 2 * LANES,  // lines of B that lie together
};

// What an adapter adds to one weight.
typedef struct {
    const Matrix *a;  // NULL if the adapter leaves this weight alone
    const Half *b;    // [strip][rank][line of the strip], with the last strip padded
    float scale;
} LowRank;

// Consecutive rows of a pass that have one adapter.
typedef struct {
    const LowRank *changes;  // by the index of the weight
    int weights;             // how many of them there are
    int first, rows;
} Segment;

INLINE const LowRank *change_of(const Segment *segment, int weight) {
    const bool listed = weight >= 0 && weight < segment->weights;
    return listed && segment->changes[weight].a ? &segment->changes[weight] : NULL;
}

// The rows of `sweep` that are in `segment`. There may be 0 or fewer.
INLINE Sweep overlap(const Segment *segment, Sweep sweep) {
    const int first = segment->first > sweep.first ? segment->first : sweep.first;
    return (Sweep){first, least(segment->first + segment->rows, sweep.first + sweep.rows) - first};
}

void prefetch_strips(const LowRank *change, int first, int end);

// Adds one strip of scale * B * reduced to some rows of `out`, which has `width` floats in each.
void add_strip(const LowRank *change, int strip, const float *reduced, Sweep part, float *out,
               int width);
