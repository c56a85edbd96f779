// From ggml's tensor types to the tiles of matrix.h.
#include "ggml_abi.h"
#include "matrix.h"

typedef struct {
    Format format;
    int columns, size;  // of one of ggml's blocks
} Source;

// 32 columns of one line, with four weights in each run.
typedef struct {
    float scale, second;
    uint32_t runs[RUNS];
} Piece;

#define EVERY_BYTE 0x01010101u

INLINE Source source_of(int type) {
    switch (type) {
        case TYPE_Q4_0: return (Source){{4, CENTRED}, 32, 18};
        case TYPE_Q4_1: return (Source){{4, SHIFTED}, 32, 20};
        case TYPE_Q5_0: return (Source){{5, CENTRED}, 32, 22};
        case TYPE_Q5_1: return (Source){{5, SHIFTED}, 32, 24};
        case TYPE_Q8_0: return (Source){{8, CENTRED}, 32, 34};
        case TYPE_Q4_K: return (Source){{4, SHIFTED}, 256, 144};
        case TYPE_Q5_K: return (Source){{5, SHIFTED}, 256, 176};
        case TYPE_Q6_K: return (Source){{6, HALVED}, 256, 210};
        default: return (Source){{0, CENTRED}, 0, 0};
    }
}

INLINE uint32_t word_at(const uint8_t *bytes) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

INLINE float half_at(const uint8_t *bytes) { return from_half((Half)(bytes[0] | bytes[1] << 8)); }

// `bits` bits from each of four bytes, starting at bit `from`.
INLINE uint32_t fields_at(const uint8_t *bytes, int from, int bits) {
    return word_at(bytes) >> from & EVERY_BYTE * ((1u << bits) - 1);
}

INLINE Piece read_q8(const uint8_t *block) {
    Piece piece = {.scale = half_at(block)};
    for (int i = 0; i < RUNS; i++) piece.runs[i] = word_at(block + 2 + 4 * i) ^ EVERY_BYTE * 128;
    return piece;
}

INLINE Piece read_q4_or_q5(const uint8_t *block, Source source) {
    const uint8_t *nibbles = block + source.size - 16;
    Piece piece = {.scale = half_at(block)};
    if (source.format.shape == SHIFTED) piece.second = half_at(block + 2);
    uint32_t fifths = source.format.bits == 5 ? word_at(nibbles - 4) : 0;
    FOR_UNROLLED (int i = 0; i < RUNS; i++) {
        uint32_t spread = (fifths >> 4 * i & 15) * 0x00204081u & EVERY_BYTE;  // a bit to a byte
        piece.runs[i] = fields_at(nibbles + 4 * (i % 4), 4 * (i / 4), 4) | spread << 4;
    }
    return piece;
}

INLINE Piece read_q4k_or_q5k(const uint8_t *block, int part, Source source) {
    const uint8_t *six = block + 4 + part, *fifths = block + 16;
    const uint8_t *nibbles = block + source.size - 128 + 32 * (part / 2);
    int scale = part < 4 ? six[0] & 63 : (six[4] & 15) | six[-4] >> 6 << 4;
    int minimum = part < 4 ? six[4] & 63 : six[4] >> 4 | six[0] >> 6 << 4;
    Piece piece = {.scale = half_at(block) * scale, .second = -half_at(block + 2) * minimum};
    for (int i = 0; i < RUNS; i++) {
        piece.runs[i] = fields_at(nibbles + 4 * i, 4 * (part % 2), 4);
        if (source.format.bits == 5) piece.runs[i] |= fields_at(fifths + 4 * i, part, 1) << 4;
    }
    return piece;
}

INLINE Piece read_q6k(const uint8_t *block, int part) {
    const int half = part / 4, quarter = part % 4;
    const uint8_t *nibbles = block + 64 * half + 32 * (quarter % 2),
                  *tops = block + 128 + 32 * half;
    const int8_t *scales = (const int8_t *)block + 192 + 2 * part;
    const float unit = half_at(block + 208);
    Piece piece = {.scale = unit * scales[0], .second = unit * scales[1]};
    for (int i = 0; i < RUNS; i++)
        piece.runs[i] = fields_at(nibbles + 4 * i, 4 * (quarter / 2), 4) |
                        fields_at(tops + 4 * i, 2 * quarter, 2) << 4;
    return piece;
}

INLINE Piece read_piece(const uint8_t *line, int index, Source source) {
    const int parts = source.columns / BLOCK;
    const uint8_t *block = line + (size_t)(index / parts) * source.size;
    if (source.format.bits == 8) return read_q8(block);
    if (source.format.bits == 6) return read_q6k(block, index % parts);
    return parts == 1 ? read_q4_or_q5(block, source)
                      : read_q4k_or_q5k(block, index % parts, source);
}

// Writes `bits` bits of each weight, starting at bit `from`, into one lane of as many planes.
INLINE void write_planes(const Piece *piece, int from, int bits, uint8_t *lane) {
    const uint32_t low = (1u << bits) - 1, high = 0xFF - low;
    FOR_UNROLLED (int plane = 0; plane < bits; plane++) {
        uint32_t word = piece->runs[plane] >> from & EVERY_BYTE * low;
        FOR_UNROLLED (int run = bits; run < RUNS; run++) {
            int up = spare_shift(bits, run, plane);
            const uint32_t part = piece->runs[run] >> from & EVERY_BYTE * (high >> up & low);
            if (up) word |= part << up;
        }
        memcpy(lane + PLANE * plane, &word, sizeof word);
    }
}

INLINE void pack_as(Source source, Matrix *m, const uint8_t *rows) {
    const Format format = m->format = source.format;
    const size_t line_size = (size_t)m->blocks * BLOCK / source.columns * source.size;
    const int lower_bits = format.bits - tile_bits(format);
    uint8_t *tile = m->tiles, *lower = lower_bits ? (uint8_t *)lower_at(m, 0, 0) : tile;
    for (int first = 0; first < m->lines; first += WIDE)
        for (int block = 0; block < m->blocks; block++, tile += tile_size(format)) {
            float scales[WIDE], seconds[WIDE];
            for (int lane = 0; lane < WIDE; lane++) {
                int line = least(first + lane, m->lines - 1);  // the last line fills its band
                Piece piece = read_piece(rows + line * line_size, block, source);
                scales[lane] = piece.scale;
                seconds[lane] = piece.second;
                uint8_t *planes = tile + header_size(format);
                write_planes(&piece, lower_bits, tile_bits(format), planes + 4 * lane);
                write_planes(&piece, 0, lower_bits, lower + 4 * lane);
            }
            lower += PLANE * lower_bits;
            for (int lane = 0; lane < WIDE; lane += LANES) {
                Half *factors = (Half *)tile + lane;
                store_halves(factors, load(scales + lane));
                if (has_second(format)) store_halves(factors + WIDE, load(seconds + lane));
            }
        }
}

size_t matrix_size(int type, int lines, int columns) {
    const Source source = source_of(type);
    if (!source.columns || lines < 1 || columns < 1 || columns % source.columns) return 0;
    size_t tiles = (size_t)divide_up(lines, WIDE) * (columns / BLOCK) * tile_size(source.format);
    // The extra line lets a SPLIT matrix start its lower bits on one.
    return sizeof(Matrix) + (tiles + 2 * CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

void matrix_pack(Matrix *m, int type, int lines, int columns, const uint8_t *rows) {
    m->lines = lines;
    m->blocks = columns / BLOCK;
    switch (type) {  // the common types get code of their own, since packing delays every start
        case TYPE_Q4_0: pack_as(source_of(TYPE_Q4_0), m, rows); break;
        case TYPE_Q5_0: pack_as(source_of(TYPE_Q5_0), m, rows); break;
        case TYPE_Q8_0: pack_as(source_of(TYPE_Q8_0), m, rows); break;
        default: pack_as(source_of(type), m, rows);
    }
}

void matrix_pack_output(Matrix *m, int type, int lines, int columns, const uint8_t *rows) {
    enum { HALF_INFINITY = 0x7C00 };  // NaNs and negative numbers have larger bits still
    Source source = source_of(TYPE_Q8_0);
    const size_t size = (size_t)lines * (columns / BLOCK) * source.size;
    bool splits = type == TYPE_Q8_0;
    for (size_t at = 0; splits && at < size; at += source.size)
        splits = (rows[at] | rows[at + 1] << 8) < HALF_INFINITY;
    if (!splits) return matrix_pack(m, type, lines, columns, rows);
    m->lines = lines;
    m->blocks = columns / BLOCK;
    source.format.shape = SPLIT;
    pack_as(source, m, rows);
}
