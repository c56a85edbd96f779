// A quantised matrix, packed for the kernels.
//
// A band is WIDE lines of the matrix, one in each lane, stored as one tile for every 32 columns.
// A tile holds the lines' half-precision scales, their second factors if its shape has them, and
// `bits` planes of 4 bytes a line. Its weights are unsigned, in 8 runs of 4 columns. Run i < bits
// is the low bits of plane i; the other runs lie end to end in the high bits that are left.
//
// A SPLIT matrix has the tiles of its weights' upper bits, and after them all the lower bits'
// planes, in the same order.
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "dots.h"
#include "library.h"

typedef enum {
    CENTRED,  // scale * (weight - 2^(bits - 1))
    SHIFTED,  // scale * weight + second
    HALVED,   // as CENTRED, but the last 16 columns have `second` as their scale
    SPLIT,    // as CENTRED, in 8 bits, with scales that are finite and not negative
} Shape;

enum { UPPER_BITS = 5, LOWER_BITS = 8 - UPPER_BITS };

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

INLINE bool has_second(Format format) { return format.shape == SHIFTED || format.shape == HALVED; }
INLINE int tile_bits(Format format) { return format.shape == SPLIT ? UPPER_BITS : format.bits; }
INLINE size_t header_size(Format format) { return has_second(format) ? 2 * FACTORS : FACTORS; }
INLINE size_t tile_size(Format format) { return header_size(format) + PLANE * tile_bits(format); }
INLINE int band_count(const Matrix *m) { return divide_up(m->lines, WIDE); }
INLINE int pair_count(const Matrix *m) { return divide_up(m->lines, PAIR); }

INLINE const uint8_t *band_at(const Matrix *m, int band) {
    return m->tiles + (size_t)band * m->blocks * tile_size(m->format);
}

// Where the lower bits of a band's block lie, in a SPLIT matrix.
INLINE const uint8_t *lower_at(const Matrix *m, int band, int block) {
    const size_t upper = band_at(m, band_count(m)) - m->tiles;
    const size_t start = (upper + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
    return m->tiles + start + ((size_t)band * m->blocks + block) * PLANE * LOWER_BITS;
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

// The same for an output layer, which is SPLIT if it can be.
void matrix_pack_output(Matrix *m, int type, int lines, int columns, const uint8_t *rows);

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

INLINE Sweep sweep_of(int rows, int row) { return sweep_at(rows, row / sweep_at(rows, 0).rows); }

// Some rows of a sweep, from its first block on.
typedef struct {
    const Activation *a;
    int count, stride;  // `stride` activations lie between a row's blocks
} Rows;

INLINE Rows rows_in(const Activation *all, int blocks, Sweep sweep, Sweep part) {
    const Activation *first = all + (size_t)sweep.first * blocks + (part.first - sweep.first);
    return (Rows){first, part.rows, sweep.rows};
}

// With few rows, memory sets the pace, and one band at a time reads it in sequence.
INLINE int bands_at_once(Rows rows) { return PAIRS_PAY && rows.count > MAX_DOTS ? MAX_BANDS : 1; }

// sums[row][band] for one band or two. `format` is the matrix's, or that of its upper bits alone.
void sum_lines(Format format, const Matrix *m, int band, int bands, Rows rows,
               Wide (*restrict sums)[MAX_BANDS]);

// Quantise `row` of `rows` into its places among `all`.
void quantise(const float *x, int blocks, int row, int rows, Activation *all);

// One pair times `part` of a sweep. `out` is the whole result, with `stride` floats between rows.
void multiply_pair(const Matrix *m, int pair, const Activation *all, Sweep sweep, Sweep part,
                   float *out, size_t stride);
