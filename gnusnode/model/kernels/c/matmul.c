// Matrix times activations. Each result is summed block by block in one lane, so it depends on
// neither the other rows nor the thread.
#include <stdlib.h>

#include "matrix.h"

enum { PREFETCH_AHEAD = 2048 };

typedef struct {
    Floats scale, second;
    Bytes weights[RUNS];
} Tile;

INLINE void quantise_block(const float *x, Activation *a) {
    Floats parts[4], top = splat(0);
    FOR_UNROLLED (int i = 0; i < 4; i++) {
        parts[i] = load(x + LANES * i);
        Floats pairs = add(parts[i], swap_pairs(parts[i]));
        top = larger(top, larger(magnitude(parts[i]), magnitude(pairs)));
    }
    const float limit = largest_lane(top), inverse = limit > 1e-30f ? 127 / limit : 0;
    FOR_UNROLLED (int i = 0; i < 4; i++) parts[i] = nearest(multiply(parts[i], splat(inverse)));
    store_bytes(a->q, parts);
    const float first = 128 * sum_lanes(add(parts[0], parts[1]));
    const float all = first + 128 * sum_lanes(add(parts[2], parts[3]));
    a->scale = limit * (1.0f / 127);
    a->bias = -all * a->scale;
    a->first_bias = -first * a->scale;
    a->offset = all == all ? (int32_t)all : 0;  // converting a NaN is undefined
}

void quantise(const float *x, int blocks, int row, int rows, Activation *all) {
    const Sweep sweep = sweep_at(rows, row / sweep_at(rows, 0).rows);
    Activation *a = all + (size_t)sweep.first * blocks + (row - sweep.first);
    for (int block = 0; block < blocks; block++, a += sweep.rows)
        quantise_block(x + BLOCK * block, a);
}

INLINE Tile unpack(const uint8_t *tile, Format format) {
    const int bits = format.bits, low = (1 << bits) - 1, high = 0xFF - low;
    Tile out = {.scale = load_halves(tile)};
    if (format.shape != CENTRED) out.second = load_halves(tile + FACTORS);
    FOR_UNROLLED (int run = bits; run < RUNS; run++) out.weights[run] = no_bytes();
    FOR_UNROLLED (int index = 0; index < bits; index++) {
        Bytes plane = load_bytes(tile + header_size(format) + PLANE * index);
        out.weights[index] = field(plane, 0, low);
        FOR_UNROLLED (int run = bits; run < RUNS; run++) {
            int down = spare_shift(bits, run, index);
            if (down)
                out.weights[run] = either(out.weights[run], field(plane, down, high >> down & low));
        }
    }
    return out;
}

// `dots` widens every weight to 8 bits, so that one bias suits all formats. This undoes it.
INLINE Tile rescaled(Tile tile, Format format) {
    const Floats narrow = splat(1.0f / (1 << (8 - format.bits)));
    tile.scale = multiply(tile.scale, narrow);
    tile.second = multiply(tile.second, format.shape == HALVED ? narrow : splat(-1.0f / 128));
    return tile;
}

INLINE void accumulate(const Tile *tile, Format format, const Activation *a, int rows,
                       Floats *sums) {
    const bool halved = format.shape == HALVED;
    Floats first[MAX_DOTS], last[MAX_DOTS];
    dots(first, tile->weights, a, rows, 0, halved ? RUNS / 2 : RUNS, format.bits);
    if (halved) dots(last, tile->weights, a, rows, RUNS / 2, RUNS / 2, format.bits);
    FOR_UNROLLED (int row = 0; row < rows; row++) {
        const Floats scale = splat(a[row].scale), bias = splat(a[row].bias);
        const Floats first_bias = halved ? splat(a[row].first_bias) : bias;
        const Floats product = format.shape == SHIFTED
                                   ? multiply(first[row], scale)
                                   : multiply_add(first[row], scale, first_bias);
        Floats sum = multiply_add(product, tile->scale, sums[row]);
        if (format.shape == SHIFTED) sum = multiply_add(bias, tile->second, sum);
        if (halved)
            sum = multiply_add(multiply_add(last[row], scale, subtract(bias, first_bias)),
                               tile->second, sum);
        sums[row] = sum;
    }
}

// Each tile is unpacked into registers once, and meets every row there: first `fours` groups of
// MAX_DOTS rows, then the `rest`, which is a constant wherever this is inlined. The sweep's
// `others` are passed over.
INLINE void sum_band(Format format, const uint8_t *tile, int blocks, const Activation *a, int fours,
                     int rest, int others, Floats *restrict sums) {
    Floats rest_sums[MAX_DOTS];
    FOR_UNROLLED (int row = 0; row < rest; row++) rest_sums[row] = splat(0);
    for (int row = 0; row < fours * MAX_DOTS; row++) sums[row] = splat(0);
    for (int block = 0; block < blocks; block++, tile += tile_size(format)) {
        FOR_UNROLLED (size_t line = 0; line < tile_size(format); line += CACHE_LINE)
            __builtin_prefetch((const void *)((uintptr_t)tile + PREFETCH_AHEAD + line));
        const Tile unpacked = rescaled(unpack(tile, format), format);
        for (int i = 0; i < fours; i++, a += MAX_DOTS)
            accumulate(&unpacked, format, a, MAX_DOTS, sums + i * MAX_DOTS);
        accumulate(&unpacked, format, a, rest, rest_sums);
        a += rest + others;
    }
    FOR_UNROLLED (int row = 0; row < rest; row++) sums[fours * MAX_DOTS + row] = rest_sums[row];
}

INLINE void sum_band_as(Format format, const Matrix *m, int band, const Activation *a, int rows,
                        int others, Floats *restrict sums) {
    const uint8_t *tiles = band_at(m, band);
    const int fours = (rows - 1) / MAX_DOTS;
    switch (rows - fours * MAX_DOTS) {
        case 1: sum_band(format, tiles, m->blocks, a, fours, 1, others, sums); break;
        case 2: sum_band(format, tiles, m->blocks, a, fours, 2, others, sums); break;
        case 3: sum_band(format, tiles, m->blocks, a, fours, 3, others, sums); break;
        default: sum_band(format, tiles, m->blocks, a, fours, 4, others, sums);
    }
}

void multiply_band(const Matrix *m, int band, const Activation *all, Sweep sweep, Sweep part,
                   float *out, size_t stride) {
    Floats sums[MAX_SWEEP];
    const Activation *a = all + (size_t)sweep.first * m->blocks + (part.first - sweep.first);
    const int bits = m->format.bits, rows = part.rows, others = sweep.rows - rows;
    const bool shifted = m->format.shape == SHIFTED;
    out += part.first * stride + band * LANES;
    for (int row = 0; row < rows; row++) __builtin_prefetch(out + row * stride, 1);
    if (bits == 8) sum_band_as((Format){8, CENTRED}, m, band, a, rows, others, sums);
    else if (bits == 6) sum_band_as((Format){6, HALVED}, m, band, a, rows, others, sums);
    else if (bits == 5 && shifted)
        sum_band_as((Format){5, SHIFTED}, m, band, a, rows, others, sums);
    else if (bits == 5) sum_band_as((Format){5, CENTRED}, m, band, a, rows, others, sums);
    else if (shifted) sum_band_as((Format){4, SHIFTED}, m, band, a, rows, others, sums);
    else sum_band_as((Format){4, CENTRED}, m, band, a, rows, others, sums);

    const int lines = m->lines - band * LANES;
    for (int row = 0; row < rows; row++, out += stride)
        if (lines >= LANES) store(out, sums[row]);
        else memcpy(out, &sums[row], lines * sizeof(float));
}

void matrix_line(const Matrix *m, int line, float *out) {
    const Format format = m->format;
    const int lane = line % LANES, centre = format.shape == SHIFTED ? 0 : 1 << (format.bits - 1);
    const uint8_t *tile = band_at(m, line / LANES);
    for (int block = 0; block < m->blocks; block++, tile += tile_size(format)) {
        const Tile unpacked = unpack(tile, format);
        const uint8_t *weights = (const uint8_t *)unpacked.weights + 4 * lane;
        float scales[LANES], seconds[LANES];
        store(scales, unpacked.scale);
        store(seconds, unpacked.second);
        const float shift = format.shape == SHIFTED ? seconds[lane] : 0;
        for (int i = 0; i < BLOCK; i++) {
            float scale = format.shape == HALVED && i >= BLOCK / 2 ? seconds[lane] : scales[lane];
            *out++ = scale * (weights[PLANE * (i / 4) + i % 4] - centre) + shift;
        }
    }
}

bool matrix_apply(const Matrix *m, const float *x, int rows, float *out) {
    Activation *all = aligned_alloc(_Alignof(Activation), sizeof *all * rows * m->blocks);
    if (!all) return false;
    for (int row = 0; row < rows; row++)
        quantise(x + (size_t)row * m->blocks * BLOCK, m->blocks, row, rows, all);
    for (int index = 0; index < sweep_count(rows); index++) {
        const Sweep sweep = sweep_at(rows, index);
        for (int band = 0; band < band_count(m); band++)
            multiply_band(m, band, all, sweep, sweep, out, m->lines);
    }
    free(all);
    return true;
}
