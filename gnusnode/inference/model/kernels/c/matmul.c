// Matrix times activations. Each result is summed block by block in one lane, so it depends on
// neither the other rows nor the thread.
#include <stdlib.h>

#include "matrix.h"

enum { PREFETCH_AHEAD = 2048 * SIDES };

// The tiles of one block, in one band or two.
typedef struct {
    Wide scale[MAX_BANDS], second[MAX_BANDS];
    Bytes weights[MAX_BANDS][RUNS];
} Tiles;

// The size of a block's largest value or pair: see `Activation`.
INLINE float limit_of(const float *x) {
    Wide top = wide_splat(0);
    FOR_UNROLLED (int i = 0; i < BLOCK; i += WIDE) {
        const Wide part = wide_load(x + i), pairs = wide_add(part, wide_swap_pairs(part));
        top = wide_larger(top, wide_larger(wide_magnitude(part), wide_magnitude(pairs)));
    }
    return largest_lane(larger(first_side(top), last_side(top)));
}

INLINE void quantise_block(const float *x, float limit, float inverse, Activation *a) {
    const Wide factor = wide_splat(inverse);
    Floats parts[4];
    FOR_UNROLLED (int i = 0; i < 4; i += SIDES) {
        const Wide part = wide_nearest(wide_multiply(wide_load(x + LANES * i), factor));
        parts[i] = first_side(part);
        parts[i + SIDES - 1] = last_side(part);
    }
    store_bytes(a->q, parts);
    const float first = 128 * sum_lanes(add(parts[0], parts[1]));
    const float all = first + 128 * sum_lanes(add(parts[2], parts[3]));
    a->scale = limit * (1.0f / 127);
    a->bias = -all * a->scale;
    a->first_bias = -first * a->scale;
    a->offset = all == all ? (int32_t)all : 0;  // converting a NaN is undefined
}

void quantise(const float *x, int blocks, int row, int rows, Activation *all) {
    const Sweep sweep = sweep_of(rows, row);
    Activation *a = all + (size_t)sweep.first * blocks + (row - sweep.first);
    float limits[blocks], inverses[blocks];  // In one loop, each block would wait for its division.
    for (int block = 0; block < blocks; block++) {
        __builtin_prefetch(a + block * sweep.rows, 1);
        limits[block] = limit_of(x + BLOCK * block);
    }
    for (int block = 0; block < blocks; block++)
        inverses[block] = limits[block] > 1e-30f ? 127 / limits[block] : 0;
    for (int block = 0; block < blocks; block++, a += sweep.rows)
        quantise_block(x + BLOCK * block, limits[block], inverses[block], a);
}

INLINE void unpack_planes(const uint8_t *planes, int bits, Bytes weights[RUNS]) {
    const int low = (1 << bits) - 1, high = 0xFF - low;
    FOR_UNROLLED (int run = bits; run < RUNS; run++) weights[run] = no_bytes();
    FOR_UNROLLED (int index = 0; index < bits; index++) {
        Bytes plane = load_bytes(planes + PLANE * index);
        weights[index] = field(plane, 0, low);
        FOR_UNROLLED (int run = bits; run < RUNS; run++) {
            int down = spare_shift(bits, run, index);
            if (down) weights[run] = either(weights[run], field(plane, down, high >> down & low));
        }
    }
}

// Overwrites each weight from bit `at` up. What lands above these `bits` bits means nothing.
INLINE void splice_planes(const uint8_t *planes, int bits, int at, Bytes weights[RUNS]) {
    FOR_UNROLLED (int index = 0; index < bits; index++) {
        Bytes plane = load_bytes(planes + PLANE * index);
        weights[index] = spliced(weights[index], plane, at, at);
        FOR_UNROLLED (int run = bits; run < RUNS; run++) {
            const int down = spare_shift(bits, run, index), from = at + bits - least(down, bits);
            if (down) weights[run] = spliced(weights[run], plane, at - down, from);
        }
    }
}

// Only a SPLIT tile has `lower` bits.
INLINE void unpack(const uint8_t *tile, const uint8_t *lower, Format format, Bytes weights[RUNS]) {
    const uint8_t *planes = tile + header_size(format);
    if (format.shape != SPLIT) return unpack_planes(planes, format.bits, weights);
    FOR_UNROLLED (int run = 0; run < RUNS; run++) weights[run] = no_bytes();
    splice_planes(lower, LOWER_BITS, 0, weights);
    splice_planes(planes, UPPER_BITS, LOWER_BITS, weights);
}

// `dots` widens every weight to 8 bits, so that one bias suits all formats. The scales undo it.
INLINE void take_tile(const uint8_t *tile, const uint8_t *lower, Format format, Tiles *tiles,
                      int band) {
    const Wide narrow = wide_splat(1.0f / (1 << (8 - format.bits)));
    const Wide second = format.shape == HALVED ? narrow : wide_splat(-1.0f / 128);
    tiles->scale[band] = wide_multiply(wide_load_halves(tile), narrow);
    if (has_second(format))
        tiles->second[band] = wide_multiply(wide_load_halves(tile + FACTORS), second);
    unpack(tile, lower, format, tiles->weights[band]);
    FOR_UNROLLED (int run = 0; run < RUNS; run++)
        tiles->weights[band][run] = prepared(tiles->weights[band][run], format.bits);
}

INLINE void accumulate(Tiles *tiles, int bands, Format format, const Activation *a, int rows,
                       Wide sums[][MAX_BANDS]) {
    const bool halved = format.shape == HALVED, shifted = format.shape == SHIFTED;
    Wide first[MAX_BANDS][MAX_DOTS], last[MAX_BANDS][MAX_DOTS];
    // Two tiles fill AVX2's registers. This has them read from memory, once for each group.
    if (bands > SIDES) __asm__ volatile("" : "+m"(*tiles));
    dots(first, tiles->weights, bands, a, rows, (Runs){0, halved ? RUNS / 2 : RUNS}, format.bits);
    if (halved) dots(last, tiles->weights, bands, a, rows, (Runs){RUNS / 2, RUNS}, format.bits);
    FOR_UNROLLED (int row = 0; row < rows; row++) {
        const Wide scale = wide_splat(a[row].scale), bias = wide_splat(a[row].bias);
        const Wide first_bias = halved ? wide_splat(a[row].first_bias) : bias;
        FOR_UNROLLED (int band = 0; band < bands; band++) {
            const Wide product = shifted ? wide_multiply(first[band][row], scale)
                                         : wide_multiply_add(first[band][row], scale, first_bias);
            Wide sum = wide_multiply_add(product, tiles->scale[band], sums[row][band]);
            if (shifted) sum = wide_multiply_add(bias, tiles->second[band], sum);
            if (halved)
                sum = wide_multiply_add(
                    wide_multiply_add(last[band][row], scale, wide_subtract(bias, first_bias)),
                    tiles->second[band], sum);
            sums[row][band] = sum;
        }
    }
}

INLINE void store_band(float *out, int lines, Wide sum) {
    if (lines >= WIDE) return wide_store(out, sum);
    float all[WIDE];
    wide_store(all, sum);
    memcpy(out, all, lines * sizeof *out);
}

INLINE void prefetch_bytes(const uint8_t *from, size_t ahead, size_t size) {
    FOR_UNROLLED (size_t line = 0; line < size; line += CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)from + ahead + line));
}

// Each tile is unpacked once, and meets every row: first in groups of MAX_DOTS, then the `rest`.
// `format`, `bands` and `rest` are constants wherever this is inlined.
INLINE void sum_bands(Format format, const Matrix *m, int band, int bands, Rows rows, int rest,
                      Wide (*restrict sums)[MAX_BANDS]) {
    const size_t size = tile_size(format), band_size = size * m->blocks;
    const size_t ahead = bands == 1 ? PREFETCH_AHEAD : bands * band_size;
    const size_t low_size = format.shape == SPLIT ? PLANE * LOWER_BITS : 0;
    const size_t low_band = low_size * m->blocks, low_ahead = bands == 1 ? ahead : bands * low_band;
    const int grouped = rows.count - rest;
    const uint8_t *tile = band_at(m, band), *lower = low_size ? lower_at(m, band, 0) : tile;
    Wide rest_sums[MAX_DOTS][MAX_BANDS] = {0};
    for (int row = 0; row < grouped; row++)
        FOR_UNROLLED (int i = 0; i < bands; i++) sums[row][i] = wide_splat(0);
    for (int left = m->blocks; left; left--, tile += size, lower += low_size, rows.a += rows.stride) {
        Tiles tiles;
        FOR_UNROLLED (int i = 0; i < bands; i++) {
            prefetch_bytes(tile + i * band_size, ahead, size);
            if (low_size) prefetch_bytes(lower + i * low_band, low_ahead, low_size);
            take_tile(tile + i * band_size, lower + i * low_band, format, &tiles, i);
        }
        for (int row = 0; row < grouped; row += MAX_DOTS)
            accumulate(&tiles, bands, format, rows.a + row, MAX_DOTS, sums + row);
        accumulate(&tiles, bands, format, rows.a + grouped, rest, rest_sums);
    }
    FOR_UNROLLED (int row = 0; row < rest; row++)
        FOR_UNROLLED (int i = 0; i < bands; i++) sums[grouped + row][i] = rest_sums[row][i];
}

// Makes `rest` a constant. It is `whole` where no rows are left over.
INLINE void sum_groups(Format format, const Matrix *m, int band, int bands, Rows rows, int whole,
                       Wide (*restrict sums)[MAX_BANDS]) {
    switch (rows.count % MAX_DOTS) {
        case 1: return sum_bands(format, m, band, bands, rows, 1, sums);
        case 2: return sum_bands(format, m, band, bands, rows, 2, sums);
        case 3: return sum_bands(format, m, band, bands, rows, 3, sums);
        default: return sum_bands(format, m, band, bands, rows, whole, sums);
    }
}

INLINE void sum_as(Format format, const Matrix *m, int band, int bands, Rows rows,
                   Wide (*restrict sums)[MAX_BANDS]) {
    if (PAIRS_PAY && bands == MAX_BANDS)
        return sum_groups(format, m, band, MAX_BANDS, rows, 0, sums);
    // These two, with no groups, are so short that unpacking is most of their time.
    if (rows.count == 1) return sum_bands(format, m, band, 1, rows, 1, sums);
    if (rows.count == 2) return sum_bands(format, m, band, 1, rows, 2, sums);
    sum_groups(format, m, band, 1, rows, MAX_DOTS, sums);
}

void sum_lines(Format format, const Matrix *m, int band, int bands, Rows rows,
               Wide (*restrict sums)[MAX_BANDS]) {
    const int bits = format.bits;
    const bool shifted = format.shape == SHIFTED;
    if (format.shape == SPLIT) sum_as((Format){8, SPLIT}, m, band, bands, rows, sums);
    else if (bits == 8) sum_as((Format){8, CENTRED}, m, band, bands, rows, sums);
    else if (bits == 6) sum_as((Format){6, HALVED}, m, band, bands, rows, sums);
    else if (bits == 5 && shifted) sum_as((Format){5, SHIFTED}, m, band, bands, rows, sums);
    else if (bits == 5) sum_as((Format){5, CENTRED}, m, band, bands, rows, sums);
    else if (shifted) sum_as((Format){4, SHIFTED}, m, band, bands, rows, sums);
    else sum_as((Format){4, CENTRED}, m, band, bands, rows, sums);
}

static void multiply_bands(const Matrix *m, int band, int bands, Rows rows, float *out,
                           size_t stride) {
    Wide sums[MAX_SWEEP][MAX_BANDS];
    sum_lines(m->format, m, band, bands, rows, sums);
    for (int row = 0; row < rows.count; row++)
        for (int i = 0, line = band * WIDE; i < bands; i++, line += WIDE)
            store_band(out + row * stride + line, m->lines - line, sums[row][i]);
}

void multiply_pair(const Matrix *m, int pair, const Activation *all, Sweep sweep, Sweep part,
                   float *out, size_t stride) {
    const Rows rows = rows_in(all, m->blocks, sweep, part);
    const int first = pair * MAX_BANDS, bands = least(MAX_BANDS, band_count(m) - first);
    out += part.first * stride;
    for (int row = 0; row < rows.count; row++)
        FOR_UNROLLED (int line = 0; line < PAIR; line += CACHE_LINE / sizeof *out)
            __builtin_prefetch(out + row * stride + pair * PAIR + line, 1);
    if (bands_at_once(rows) > 1) multiply_bands(m, first, bands, rows, out, stride);
    else
        for (int i = 0; i < bands; i++) multiply_bands(m, first + i, 1, rows, out, stride);
}

void matrix_line(const Matrix *m, int line, float *out) {
    const Format format = m->format;
    const int lane = line % WIDE, centre = format.shape == SHIFTED ? 0 : 1 << (format.bits - 1);
    const uint8_t *tile = band_at(m, line / WIDE);
    for (int block = 0; block < m->blocks; block++, tile += tile_size(format)) {
        Bytes runs[RUNS];
        unpack(tile, format.shape == SPLIT ? lower_at(m, line / WIDE, block) : NULL, format, runs);
        const uint8_t *weights = (const uint8_t *)runs + 4 * lane;
        const Half *factors = (const Half *)tile + lane;
        const float first = from_half(factors[0]);
        const float second = has_second(format) ? from_half(factors[WIDE]) : 0;
        const float shift = format.shape == SHIFTED ? second : 0;
        for (int i = 0; i < BLOCK; i++) {
            const float scale = format.shape == HALVED && i >= BLOCK / 2 ? second : first;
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
        for (int pair = 0; pair < pair_count(m); pair++)
            multiply_pair(m, pair, all, sweep, sweep, out, m->lines);
    }
    free(all);
    return true;
}
