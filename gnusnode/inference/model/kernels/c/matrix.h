// A quantised matrix, packed for the kernels.
//
// A band is WIDE lines of the matrix, one in each lane, stored as one tile for every 32 columns.
// A tile holds the lines' half-precision scales, their second factors if its shape has them, and
// `bits` planes of 4 bytes a line. Its weights are unsigned, in 8 runs of 4 columns. Run i < bits
// is the low bits of plane i; the other runs lie end to end in the high bits that are left.
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "dots.h"
#include "library.h"

typedef enum {
    CENTRED,  // scale * (weight - 2^(bits - 1))
    SHIFTED,  // scale * weight + second
    HALVED,   // as CENTRED, but the last 16 columns have `second` as their scale
} Shape;

typedef struct {
    int bits;
    Shape shape;
} Format;

typedef struct {
    Format format;
    int lines, blocks;
    _Alignas(CACHE_LINE) uint8_t tiles[];
} Matrix;

enum { PLANE = sizeof(Bytes), FACTORS = WIDE * sizeof(Half) };
// Lines are multiplied a pair of bands at a time. Their results fill whole cache lines.
enum { PAIR = MAX_BANDS * WIDE };

INLINE size_t header_size(Format format) { return format.shape == CENTRED ? FACTORS : 2 * FACTORS; }
INLINE size_t tile_size(Format format) { return header_size(format) + PLANE * (size_t)format.bits; }
INLINE int pair_count(const Matrix *m) { return divide_up(m->lines, PAIR); }

INLINE const uint8_t *band_at(const Matrix *m, int band) {
    return m->tiles + (size_t)band * m->blocks * tile_size(m->format);
}

// How far `plane` is shifted down to give its part of `run`; 0 if it holds none of it.
INLINE int spare_shift(int bits, int run, int plane) {
    int down = bits + (run - bits) * bits - plane * (8 - bits);
    return down > 0 && down < 8 ? down : 0;
}

// The bytes that a matrix of this ggml type needs, in whole cache lines; 0 if it is not covered.
EXPORT size_t matrix_size(int type, int lines, int columns);

// Pack ggml's rows into `matrix_size` bytes that start on a cache line.
EXPORT void matrix_pack(Matrix *m, int type, int lines, int columns, const uint8_t *rows);

// One line as floats.
EXPORT void matrix_line(const Matrix *m, int line, float *out);

// out[rows][lines] from x[rows][columns], on this thread. False if memory is short.
EXPORT bool matrix_apply(const Matrix *m, const float *x, int rows, float *out);

// Rows are multiplied in sweeps. Within a sweep, activations lie block by block, then row by row.
enum { MAX_SWEEP = 32 };

typedef struct {
    int first, rows;
} Sweep;

INLINE int sweep_count(int rows) { return divide_up(rows, MAX_SWEEP); }

INLINE Sweep sweep_at(int rows, int index) {
    const int size = divide_up(rows, sweep_count(rows) * MAX_DOTS) * MAX_DOTS;
    return (Sweep){index * size, least(size, rows - index * size)};
}

// Quantise `row` of `rows` into its places among `all`.
void quantise(const float *x, int blocks, int row, int rows, Activation *all);

// One pair times `part` of a sweep. `out` is the whole result, with `stride` floats between rows.
void multiply_pair(const Matrix *m, int pair, const Activation *all, Sweep sweep, Sweep part,
                   float *out, size_t stride);
