// A row's softmax runs over stretches of 64 positions, counted from its first. The order of every
// sum thus depends on positions alone: not on the cells, the other rows or the thread.
#include "attention.h"

#include <math.h>

#include "simd.h"

enum {
    STRETCH = 64,           // its keys and values stay near the CPU for all the rows of a task
    MAX_ROWS = 16,          // in a task
    MAX_HEADS = 4,          // in a task
    GROUP = 4 * SIDES,      // cells that are scored together
    MAX_SUMS = 12 * SIDES,  // vectors of sums that the registers can hold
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

// Some of a group's four vectors. Vector c has cell c, and on a second side cell c + 4.
INLINE void score_some(const Attention *a, const Half *const keys[GROUP],
                       const float *const queries[], int heads, Range some, Wide sums[][4]) {
    for (int first = 0; first < a->key_size; first += HEAD_STEP)
        FOR_UNROLLED (int d = first; d < first + HEAD_STEP; d += LANES) {
            Wide parts[MAX_HEADS];
            FOR_UNROLLED (int h = 0; h < heads; h++) parts[h] = wide_repeat(queries[h] + d);
            FOR_UNROLLED (int c = some.first; c < some.first + some.count; c++) {
                const Wide key = wide_join_halves(keys[c] + d, keys[c + GROUP - 4] + d);
                FOR_UNROLLED (int h = 0; h < heads; h++)
                    sums[h][c] = wide_multiply_add(key, parts[h], sums[h][c]);
            }
        }
}

INLINE void score(const Attention *a, Stretch s, int row, int head, int heads,
                  float scores[][STRETCH]) {
    const int at_once = 4 * heads <= MAX_SUMS ? 4 : 2;
    const float *queries[MAX_HEADS];
    FOR_UNROLLED (int h = 0; h < heads; h++)
        queries[h] = (float *)head_at(a->queries, row, head + h);
    for (int i = 0; i < s.count; i += GROUP) {
        const Half *keys[GROUP];
        FOR_UNROLLED (int c = 0; c < GROUP; c++) {
            keys[c] = (const Half *)(s.keys + s.cells[i + c] * a->keys.stride);
            if (s.cold)
                prefetch_halves(s.values + s.cells[i + c] * a->values.stride, a->value_size);
        }
        Wide sums[MAX_HEADS][4] = {0};
        FOR_UNROLLED (int c = 0; c < 4; c += at_once)
            score_some(a, keys, queries, heads, (Range){c, at_once}, sums);
        FOR_UNROLLED (int h = 0; h < heads; h++) wide_store_sums(scores[h] + i, sums[h]);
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

INLINE void rescale(const Attention *a, int row, int head, Floats factor) {
    float *out = (float *)head_at(a->out, row, head), *end = out + a->value_size;
    for (; out < end; out += LANES) store(out, multiply(load(out), factor));
}

INLINE void blend(const Attention *a, Stretch s, int row, int head, int heads,
                  float weights[][STRETCH]) {
    enum { MAX_PARTS = HEAD_STEP / WIDE };
    const int parts = MAX_PARTS * heads <= MAX_SUMS ? MAX_PARTS : MAX_PARTS / 2;
    for (int d = 0; d < a->value_size; d += parts * WIDE) {
        float *out[MAX_HEADS];
        Wide sums[MAX_HEADS][MAX_PARTS];
        FOR_UNROLLED (int h = 0; h < heads; h++) {
            out[h] = (float *)head_at(a->out, row, head + h) + d;
            FOR_UNROLLED (int p = 0; p < parts; p++) sums[h][p] = wide_load(out[h] + WIDE * p);
        }
        // Keys of the next stretch to prefetch.
        const int ahead = s.cold && d % HEAD_STEP == 0 ? s.left - STRETCH : 0;
        for (int i = 0; i < s.count; i++) {
            const Half *value = (const Half *)(s.values + s.cells[i] * a->values.stride) + d;
            if (i < ahead)
                __builtin_prefetch((Half *)(s.keys + s.cells[STRETCH + i] * a->keys.stride) + d);
            Wide shares[MAX_HEADS];
            FOR_UNROLLED (int h = 0; h < heads; h++) shares[h] = wide_splat(weights[h][i]);
            FOR_UNROLLED (int p = 0; p < parts; p++) {
                const Wide part = wide_load_halves(value + WIDE * p);
                FOR_UNROLLED (int h = 0; h < heads; h++)
                    sums[h][p] = wide_multiply_add(part, shares[h], sums[h][p]);
            }
        }
        FOR_UNROLLED (int h = 0; h < heads; h++)
            FOR_UNROLLED (int p = 0; p < parts; p++) wide_store(out[h] + WIDE * p, sums[h][p]);
    }
}

// `heads` is a constant wherever this is inlined.
INLINE void attend_stretch(const Attention *a, Stretch s, int row, int head, int heads,
                           Softmax *softmax) {
    _Alignas(CACHE_LINE) float scores[MAX_HEADS][STRETCH];
    score(a, s, row, head, heads, scores);
    FOR_UNROLLED (int h = 0; h < heads; h++)
        rescale(a, row, head + h, weigh(softmax + h, scores[h], s.count, a->scale * LOG2_E));
    blend(a, s, row, head, heads, scores);
}

static void attend_heads(const Attention *a, Stretch s, int row, Range heads,
                         Softmax *softmax) {
    switch (heads.count) {
        case 1: return attend_stretch(a, s, row, heads.first, 1, softmax);
        case 2: return attend_stretch(a, s, row, heads.first, 2, softmax);
        case 3: return attend_stretch(a, s, row, heads.first, 3, softmax);
        default: return attend_stretch(a, s, row, heads.first, 4, softmax);
    }
}

static void begin(const Attention *a, int row, int head, Softmax *softmax) {
    *softmax = (Softmax){splat(0), -INFINITY};
    memset(head_at(a->out, row, head), 0, a->value_size * sizeof(float));
}

static void finish(const Attention *a, int row, int head, const Softmax *softmax) {
    const float total = sum_lanes(softmax->total);
    rescale(a, row, head, splat(total > 0 ? 1 / total : 0));
}

// The fewer the tasks, the more rows and heads share each read. But the threads need equal shares.
static int row_parts(const Attention *a) {
    const int parts = divide_up(a->rows, MAX_ROWS);
    if (a->kv_heads % a->threads == 0) return parts;
    return least(a->rows, divide_up(parts, a->threads) * a->threads);
}

static int group_parts(const Attention *a) {
    const int parts = divide_up(a->group, MAX_HEADS);
    return a->kv_heads * a->rows * parts < a->threads ? divide_up(a->group, 2) : parts;
}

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
    Range rows = part_of(a->rows, task % across, across);
    Range heads = part_of(a->group, task / across % within, within);
    rows.first += a->first_row;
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
