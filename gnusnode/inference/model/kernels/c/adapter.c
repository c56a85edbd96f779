// Each result is summed rank by rank in one lane, so it depends on no other row.
#include "adapter.h"

INLINE const Half *strip_at(const LowRank *change, int strip) {
    return change->b + (size_t)strip * change->a->lines * STRIP;
}

void prefetch_strips(const LowRank *change, int first, int end) {
    const Half *stop = strip_at(change, end);
    for (const Half *at = strip_at(change, first); at < stop; at += CACHE_LINE / sizeof *at)
        __builtin_prefetch(at);
}

enum { PARTS = STRIP / WIDE };

INLINE void add_scaled(const Wide sums[PARTS], float scale, float *out) {
    FOR_UNROLLED (int part = 0; part < PARTS; part++, out += WIDE)
        wide_store(out, wide_multiply_add(sums[part], wide_splat(scale), wide_load(out)));
}

// `rows` is a constant wherever this is inlined.
INLINE void add_rows(const LowRank *change, int strip, const float *reduced, int rows, float *out,
                     int width) {
    const Half *b = strip_at(change, strip);
    const int rank = change->a->lines, lines = width - strip * STRIP;
    Wide sums[MAX_DOTS][PARTS] = {0};
    for (int i = 0; i < rank; i++, b += STRIP)
        FOR_UNROLLED (int row = 0; row < rows; row++) {
            const Wide x = wide_splat(reduced[row * REDUCED_STRIDE + i]);
            FOR_UNROLLED (int part = 0; part < PARTS; part++)
                sums[row][part] =
                    wide_multiply_add(wide_load_halves(b + WIDE * part), x, sums[row][part]);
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
