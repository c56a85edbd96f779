// A row's softmax runs over stretches of 64 positions, counted from its first. The order of every
// sum thus depends on positions alone: not on the cells, the other rows or the thread.
#include "attention.h"

#include <math.h>

#include "simd.h"

enum {
    STRETCH = 64,   // its keys and values stay in the first-level cache for all the rows of a task
    MAX_ROWS = 16,  // in a task
    MAX_HEADS = 3,  // in a task: what 16 registers can hold
};

typedef struct {
    int first, count;
} Range;

typedef struct {
    Floats total;
    float top;
} Softmax;

typedef struct {
    const char *keys, *values;
    const int32_t *cells;
    int count, left;  // cells in this stretch, and from its start to the row's last
    bool cold;        // whether they may be far from the CPU, since the row before had others
} Stretch;

INLINE char *head_at(Heads heads, int index, int head) {
    return heads.data + index * heads.stride + head * heads.head_stride;
}

INLINE void prefetch_halves(const char *from, int count) {
    for (size_t i = 0; i < count * sizeof(Half); i += CACHE_LINE) __builtin_prefetch(from + i);
}

INLINE void score(const Attention *a, Stretch s, int row, int head, int heads,
                  float scores[MAX_HEADS][STRETCH]) {
    for (int i = 0; i < s.count; i += CELL_STEP) {
        const char *keys[CELL_STEP];
        Floats sums[MAX_HEADS][CELL_STEP];
        FOR_UNROLLED (int c = 0; c < CELL_STEP; c++) {
            keys[c] = s.keys + s.cells[i + c] * a->keys.stride;
            if (s.cold)
                prefetch_halves(s.values + s.cells[i + c] * a->values.stride, a->value_size);
            FOR_UNROLLED (int h = 0; h < heads; h++) sums[h][c] = splat(0);
        }
        for (int d = 0; d < a->key_size; d += LANES) {
            Floats queries[MAX_HEADS];
            FOR_UNROLLED (int h = 0; h < heads; h++)
                queries[h] = load((float *)head_at(a->queries, row, head + h) + d);
            FOR_UNROLLED (int c = 0; c < CELL_STEP; c++) {
                const Floats key = load_halves(keys[c] + d * sizeof(Half));
                FOR_UNROLLED (int h = 0; h < heads; h++)
                    sums[h][c] = multiply_add(key, queries[h], sums[h][c]);
            }
        }
        FOR_UNROLLED (int h = 0; h < heads; h++) store_sums(scores[h] + i, sums[h]);
    }
}

// Turn scores into weights. Returns the factor that brings earlier sums to their scale.
INLINE Floats weigh(Softmax *softmax, float scores[STRETCH], int count, float scale) {
    for (int i = count; i % LANES; i++) scores[i] = -INFINITY;
    Floats tops = splat(softmax->top);
    for (int i = 0; i < count; i += LANES) tops = larger(tops, load(scores + i));
    const float top = largest_lane(tops);
    const Floats fade = power_of_two(splat((softmax->top - top) * scale));
    Floats total = multiply(softmax->total, fade);
    for (int i = 0; i < count; i += LANES) {
        Floats weights =
            power_of_two(multiply(subtract(load(scores + i), splat(top)), splat(scale)));
        store(scores + i, weights);
        total = add(total, weights);
    }
    *softmax = (Softmax){total, top};
    return fade;
}

INLINE void blend(const Attention *a, Stretch s, int row, int head, int heads,
                  float weights[MAX_HEADS][STRETCH], const Floats *fades) {
    enum { PARTS = HEAD_STEP / LANES };
    const int ahead = s.cold ? s.left - STRETCH : 0;  // keys of the next stretch to prefetch
    for (int d = 0; d < a->value_size; d += HEAD_STEP) {
        float *out[MAX_HEADS];
        Floats sums[MAX_HEADS][PARTS];
        FOR_UNROLLED (int h = 0; h < heads; h++) {
            out[h] = (float *)head_at(a->out, row, head + h) + d;
            FOR_UNROLLED (int p = 0; p < PARTS; p++)
                sums[h][p] = multiply(load(out[h] + LANES * p), fades[h]);
        }
        for (int i = 0; i < s.count; i++) {
            const Half *value = (const Half *)(s.values + s.cells[i] * a->values.stride) + d;
            if (i < ahead)
                __builtin_prefetch((Half *)(s.keys + s.cells[STRETCH + i] * a->keys.stride) + d);
            FOR_UNROLLED (int p = 0; p < PARTS; p++) {
                const Floats part = load_halves(value + LANES * p);
                FOR_UNROLLED (int h = 0; h < heads; h++)
                    sums[h][p] = multiply_add(part, splat(weights[h][i]), sums[h][p]);
            }
        }
        FOR_UNROLLED (int h = 0; h < heads; h++)
            FOR_UNROLLED (int p = 0; p < PARTS; p++) store(out[h] + LANES * p, sums[h][p]);
    }
}

INLINE void attend_stretch(const Attention *a, Stretch s, int row, int head, int heads,
                           Softmax *softmax) {
    float scores[MAX_HEADS][STRETCH];
    Floats fades[MAX_HEADS];
    score(a, s, row, head, heads, scores);
    for (int h = 0; h < heads; h++)
        fades[h] = weigh(softmax + h, scores[h], s.count, a->scale * LOG2_E);
    blend(a, s, row, head, heads, scores, fades);
}

static void attend_heads(const Attention *a, Stretch s, int row, Range heads, Softmax *softmax) {
    switch (heads.count) {
        case 1: attend_stretch(a, s, row, heads.first, 1, softmax); break;
        case 2: attend_stretch(a, s, row, heads.first, 2, softmax); break;
        default: attend_stretch(a, s, row, heads.first, 3, softmax);
    }
}

static void begin(const Attention *a, int row, int head, Softmax *softmax) {
    *softmax = (Softmax){splat(0), -INFINITY};
    memset(head_at(a->out, row, head), 0, a->value_size * sizeof(float));
}

static void finish(const Attention *a, int row, int head, const Softmax *softmax) {
    float *out = (float *)head_at(a->out, row, head), total = sum_lanes(softmax->total);
    const Floats share = splat(total > 0 ? 1 / total : 0);
    for (int d = 0; d < a->value_size; d += LANES) store(out + d, multiply(load(out + d), share));
}

static int row_parts(const Attention *a) {
    const int parts = divide_up(a->rows, MAX_ROWS);
    return least(a->rows, divide_up(parts, a->threads) * a->threads);
}

static int group_parts(const Attention *a) { return divide_up(a->group, MAX_HEADS); }

int attention_tasks(const Attention *a) { return a->kv_heads * group_parts(a) * row_parts(a); }

static Range part_of(int total, int part, int parts) {
    const int first = total * part / parts;
    return (Range){first, total * (part + 1) / parts - first};
}

static Stretch stretch_at(const Attention *a, int kv_head, int row, int start, bool first_row) {
    const Visible *visible = a->visible;
    Stretch s = {.keys = head_at(a->keys, 0, kv_head), .values = head_at(a->values, 0, kv_head)};
    s.cells = visible->cells + row * visible->stride + start;
    s.left = visible->counts[row] - start;
    s.count = least(s.left, STRETCH);
    s.cold = first_row || s.cells[s.count / 2] != (s.cells - visible->stride)[s.count / 2];
    if (s.cold && !start)  // later keys are fetched during the stretch before theirs
        for (int i = 0; i < s.count; i++)
            prefetch_halves(s.keys + s.cells[i] * a->keys.stride, a->key_size);
    return s;
}

void attend(const Attention *a, int task) {
    const int across = row_parts(a), within = group_parts(a), kv_head = task / across / within;
    const Range rows = part_of(a->rows, task % across, across);
    Range heads = part_of(a->group, task / across % within, within);
    heads.first += kv_head * a->group;
    const int32_t *counts = a->visible->counts + rows.first;

    Softmax softmax[MAX_ROWS][MAX_HEADS];
    int longest = 0;
    for (int r = 0; r < rows.count; r++) {
        for (int h = 0; h < heads.count; h++)
            begin(a, rows.first + r, heads.first + h, &softmax[r][h]);
        if (counts[r] > longest) longest = counts[r];
    }
    for (int start = 0; start < longest; start += STRETCH)
        for (int r = 0; r < rows.count; r++) {
            if (start >= counts[r]) continue;
            const Stretch s = stretch_at(a, kv_head, rows.first + r, start, r == 0);
            attend_heads(a, s, rows.first + r, heads, softmax[r]);
        }
    for (int r = 0; r < rows.count; r++)
        for (int h = 0; h < heads.count; h++)
            finish(a, rows.first + r, heads.first + h, &softmax[r][h]);
}
