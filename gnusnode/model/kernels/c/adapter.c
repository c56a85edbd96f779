// Each result is summed rank by rank in one lane, so it depends on no other row.
#include "adapter.h"

INLINE const Half *strip_at(const LowRank *change, int strip) {
    return change->b + (size_t)strip * change->a->lines * STRIP;
}

void prefetch_strip(const LowRank *change, int strip) {
    const char *end = (const char *)strip_at(change, strip + 1);
    for (const char *at = (const char *)strip_at(change, strip); at < end; at += CACHE_LINE)
        __builtin_prefetch(at);
}

INLINE void add_scaled(const Floats sums[2], float scale, float *out) {
    FOR_UNROLLED (int half = 0; half < 2; half++, out += LANES)
        store(out, multiply_add(sums[half], splat(scale), load(out)));
}

// `rows` is a constant wherever this is inlined.
INLINE void add_rows(const LowRank *change, int strip, const float *reduced, int rows, float *out,
                     int width) {
    const Half *b = strip_at(change, strip);
    const int rank = change->a->lines, lines = width - strip * STRIP;
    Floats sums[MAX_DOTS][2];
    FOR_UNROLLED (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = splat(0);
    for (int i = 0; i < rank; i++, b += STRIP) {
        const Floats low = load_halves(b), high = load_halves(b + LANES);
        FOR_UNROLLED (int row = 0; row < rows; row++) {
            const Floats x = splat(reduced[row * REDUCED_STRIDE + i]);
            sums[row][0] = multiply_add(low, x, sums[row][0]);
            sums[row][1] = multiply_add(high, x, sums[row][1]);
        }
    }
    FOR_UNROLLED (int row = 0; row < rows; row++, out += width) {
        if (lines >= STRIP) {
            add_scaled(sums[row], change->scale, out);
            continue;
        }
        float padded[STRIP] = {0};
        memcpy(padded, out, lines * sizeof *out);
        add_scaled(sums[row], change->scale, padded);
        memcpy(out, padded, lines * sizeof *out);
    }
}

void add_strip(const LowRank *change, int strip, const float *reduced, Sweep part, float *out,
               int width) {
    reduced += part.first * REDUCED_STRIDE;
    out += (size_t)part.first * width + strip * STRIP;
    for (int left = part.rows; left > 0; left -= MAX_DOTS) {
        switch (left) {
            case 1: return add_rows(change, strip, reduced, 1, out, width);
            case 2: return add_rows(change, strip, reduced, 2, out, width);
            case 3: return add_rows(change, strip, reduced, 3, out, width);
            default: add_rows(change, strip, reduced, 4, out, width);
        }
        reduced += MAX_DOTS * REDUCED_STRIDE;
        out += (size_t)MAX_DOTS * width;
    }
}
