// A millisecond of work on fixed inputs, through every loop that differs between instruction sets.
#include "self_test.h"

#include <stdlib.h>

#include "adapter.h"
#include "attention.h"

const int kernels_version = KERNELS_VERSION;

// Lines that end within a band, a group of four heads, and cells that end within a stretch.
enum { LINES = 51, COLUMNS = 256, ROWS = 8, RANK = 5, HEADS = 4, CELLS = 75 };
enum { STRIDE = CELLS + CELL_STEP };

typedef struct {
    _Alignas(CACHE_LINE) uint8_t packed[2 * LINES * COLUMNS];
    uint8_t bytes[2 * LINES * COLUMNS];
    float x[ROWS * REDUCED_STRIDE], out[ROWS * COLUMNS];
    int32_t cells[ROWS * STRIDE], counts[ROWS];
    uint64_t digest;
} Work;

static void take_results(Work *work, int count) {
    for (int i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, work->out + i, sizeof bits);
        work->digest = (work->digest ^ bits) * 1099511628211u;  // FNV-1a
    }
}

static void make_inputs(Work *work) {
    uint32_t state = 1;
    // Wherever two bytes are read as a half float, its exponent must not be the largest.
    for (size_t i = 0; i < sizeof work->bytes; i++) {
        state = state * 1664525 + 1013904223;
        work->bytes[i] = state >> 24 & (i % 2 ? 0xBF : 0xFF);
    }
    for (int i = 0; i < ROWS * REDUCED_STRIDE; i++) work->x[i] = (int8_t)work->bytes[2 * i] / 64.0f;
    for (int row = 0; row < ROWS; row++) {
        work->counts[row] = CELLS - 3 * row;
        for (int i = 0; i < STRIDE; i++) work->cells[row * STRIDE + i] = i * (1 + row / 4) % CELLS;
    }
}

static bool try_products(Work *work) {
    static const int TYPES[] = {TYPE_Q4_0, TYPE_Q4_1, TYPE_Q5_0, TYPE_Q5_1, TYPE_Q6_K, TYPE_Q8_0};
    for (size_t i = 0; i < sizeof TYPES / sizeof *TYPES; i++) {
        matrix_pack((Matrix *)work->packed, TYPES[i], LINES, COLUMNS, work->bytes);
        for (int rows = 1; rows <= ROWS; rows++) {
            if (!matrix_apply((Matrix *)work->packed, work->x, rows, work->out)) return false;
            take_results(work, rows * LINES);
        }
    }
    return true;
}

static void try_adapter(Work *work) {
    const LowRank change = {&(Matrix){.lines = RANK}, (Half *)work->bytes, 0.5f};
    for (int rows = 1; rows <= MAX_DOTS; rows++)
        for (int strip = 0; strip * STRIP < LINES; strip++)
            add_strip(&change, strip, work->x, (Sweep){0, rows}, work->out, LINES);
    take_results(work, MAX_DOTS * LINES);
}

static void try_attention(Work *work) {
    enum { SIZE = COLUMNS / HEADS };
    const Visible visible = {.stride = STRIDE, .cells = work->cells, .counts = work->counts};
    Attention a = {
        .queries = {(char *)work->x, COLUMNS * sizeof(float), SIZE * sizeof(float)},
        .out = {(char *)work->out, COLUMNS * sizeof(float), SIZE * sizeof(float)},
        .keys = {(char *)work->bytes, 2 * SIZE * sizeof(Half), 0},
        .values = {(char *)work->bytes + SIZE * sizeof(Half), 2 * SIZE * sizeof(Half), 0},
        .kv_heads = 1, .key_size = SIZE, .value_size = SIZE, .threads = 1,
        .scale = 0.3f, .visible = &visible};
    for (a.group = HEADS; a.group; a.group--) {
        // The first half of the rows see the same cells, so on their own they are scored jointly.
        for (a.rows = ROWS; a.rows >= ROWS / 2; a.rows /= 2)
            for (int task = 0; task < attention_tasks(&a); task++) attend(&a, task);
        take_results(work, ROWS * COLUMNS);
    }
}

uint64_t kernels_digest(void) {
    Work *work = aligned_alloc(CACHE_LINE, sizeof *work);
    if (!work) return 0;
    work->digest = 14695981039346656037u;
    make_inputs(work);
    const bool ran = try_products(work);
    if (ran) try_adapter(work), try_attention(work);
    const uint64_t digest = ran ? work->digest : 0;
    free(work);
    return digest;
}
