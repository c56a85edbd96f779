// The output layer, of which most choices need only the few best lines.
//
// A row that is "bounded" meets only the upper bits of a SPLIT matrix. That gives an upper bound on
// each band's logits, and the bounds take the place of the row's logits. Once the row is wanted,
// a search multiplies whole the bands that could hold one of its best tokens.
#pragma once
#include "matrix.h"

enum { MAX_RANKED = 128 };

typedef struct {
    const Matrix *matrix;  // NULL unless rows can be bounded
    float factor;          // from a product to a logit; above 0
    float *logits;         // [row][line]
    int rows;
    const Activation *exact;
    Activation *raised;  // the same rows, which make up for the lower bits
} OutputLayer;

// Which tokens a search must find: those among the `count` best, and within `margin` of the best.
typedef struct {
    int count;  // 1 to MAX_RANKED
    float margin;
    const int64_t *unranked;  // in rising order: tokens that may be found, but displace no other
    int unranked_count;
    int64_t *tokens;  // these two have room for every token
    float *logits;
} Query;

// A mask is NULL, or a bit for each token, in whole words of 32. These are one band's bits.
INLINE uint32_t allowed_in(const uint8_t *mask, int band) {
    uint32_t bits = mask ? 0 : (1u << WIDE) - 1;
    if (mask) memcpy(&bits, mask + band * (WIDE / 8), WIDE / 8);
    return bits;
}

// Makes a row's `raised` activations. False if it cannot be bounded, as with a NaN.
bool raise_row(const OutputLayer *layer, int row);

// Bounds the allowed logits of a pair's bands, in `part` of a sweep. `masks` may be NULL.
void bound_pair(const OutputLayer *layer, int pair, Sweep sweep, Sweep part,
                const uint8_t *const *masks);

// Finds allowed tokens of a bounded row, and perhaps more than were asked for. Returns how many.
int search_row(const OutputLayer *layer, int row, const uint8_t *mask, const Query *query);
