// A row's softmax runs over stretches of 64 positions, counted from its first. The order of every
// sum thus depends on positions alone: not on the cells, the other rows or the thread.
//
// While the rows of a task see the same cells, as in a prompt or a draft, they are scored jointly,
// with one query in each lane. From there on each goes alone, with its dimensions across the lanes.
// Both ways take the same sums in the same order.
#include "attention.h"

#include <math.h>

#include "simd.h"

enum {
    STRETCH = 64,           // its keys and values stay near the CPU for all the rows of a task
    MAX_ROWS = 16,          // in a task
    MAX_HEADS = 4,          // in a task
    GROUP = 4 * SIDES,      // cells that are scored together
    MAX_SUMS = 12 * SIDES,  // vectors of sums that the registers can hold
    JOINT_STEP = 16,        // joint scoring pays only for whole multiples of this many queries
    MAX_JOINT_SIZE = 128,   // of keys that are scored jointly, so that musl's stacks have room
    // Of queries in a task, and a spare one, so that arrays of them spread over the cache's sets.
    MAX_VECTORS = MAX_ROWS * MAX_HEADS / WIDE + 1,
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

INLINE void prefetch_halves(const char *from, int n) { prefetch_range(from, n * sizeof(Half)); }

// Some of a group's four vectors. Vector c has cell c, and on a second side cell c + 4.
INLINE void score_some(const Attention *a, const Half *const keys[GROUP],
                       const float *const queries[], int heads, Range some, Wide sums[][4]) {
    for (int first = 0; first < a->key_size; first += HEAD_STEP)
        FOR_UNROLLED (int d = first; d < first + HEAD_STEP; d += LANES) {
            Wide parts[MAX_HEADS];
            FOR_UNROLLED (int h = 0; h < heads; h++) parts[h] = on_each_side(load(queries[h] + d));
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

INLINE Wide weight_of(Wide score, Wide top, float scale) {
    return wide_power_of_two(wide_multiply(wide_subtract(score, top), wide_splat(scale)));
}

// Turn scores into weights. Returns the factor that brings earlier sums to their scale.
INLINE float weigh(Softmax *softmax, float scores[STRETCH], int count, float scale) {
    for (int i = count; i % WIDE; i++) scores[i] = -INFINITY;
    Floats tops = splat(softmax->top);
    for (int i = 0; i < count; i += LANES) tops = larger(tops, load(scores + i));
    const float top = largest_lane(tops);
    const Floats fade = power_of_two(splat((softmax->top - top) * scale));
    for (int i = 0; i < count; i += WIDE)
        wide_store(scores + i, weight_of(wide_load(scores + i), wide_splat(top), scale));
    Floats total = multiply(softmax->total, fade);
    for (int i = 0; i < count; i += LANES) total = add(total, load(scores + i));
    *softmax = (Softmax){total, top};
    return largest_lane(fade);
}

// The shares of a stretch's cells in a row's heads: of[head * head_stride + cell * cell_stride].
typedef struct {
    const float *of;
    int head_stride, cell_stride;
    const float *fades;  // for each head, the factor that brings its earlier sums to their scale
} Weights;

// Adds the cells' values to `parts` vectors of each head's result, from dimension `d` on.
INLINE void blend_some(const Attention *a, Stretch s, int row, int head, int heads, Weights weights,
                       int d, int parts) {
    float *out[MAX_HEADS];
    Wide sums[MAX_HEADS][4];
    FOR_UNROLLED (int h = 0; h < heads; h++) {
        out[h] = (float *)head_at(a->out, row, head + h) + d;
        FOR_UNROLLED (int p = 0; p < parts; p++)
            sums[h][p] = wide_multiply(wide_load(out[h] + WIDE * p), wide_splat(weights.fades[h]));
    }
    // Keys of the next stretch to prefetch.
    const int ahead = s.cold && d % HEAD_STEP == 0 ? s.left - STRETCH : 0;
    for (int i = 0; i < s.count; i++) {
        const Half *value = (const Half *)(s.values + s.cells[i] * a->values.stride) + d;
        if (i < ahead)
            prefetch_halves(s.keys + s.cells[STRETCH + i] * a->keys.stride + d * sizeof(Half),
                            parts * WIDE);
        Wide shares[MAX_HEADS];
        FOR_UNROLLED (int h = 0; h < heads; h++)
            shares[h] = wide_splat(weights.of[h * weights.head_stride + i * weights.cell_stride]);
        FOR_UNROLLED (int p = 0; p < parts; p++) {
            const Wide part = wide_load_halves(value + WIDE * p);
            FOR_UNROLLED (int h = 0; h < heads; h++)
                sums[h][p] = wide_multiply_add(part, shares[h], sums[h][p]);
        }
    }
    FOR_UNROLLED (int h = 0; h < heads; h++)
        FOR_UNROLLED (int p = 0; p < parts; p++) wide_store(out[h] + WIDE * p, sums[h][p]);
}

INLINE void blend(const Attention *a, Stretch s, int row, int head, int heads, Weights weights) {
    const int parts = 4 * heads <= MAX_SUMS ? 4 : 2;
    int d = 0;
    for (; d + parts * WIDE <= a->value_size; d += parts * WIDE)
        blend_some(a, s, row, head, heads, weights, d, parts);
    if (parts * WIDE > HEAD_STEP && d < a->value_size)
        blend_some(a, s, row, head, heads, weights, d, HEAD_STEP / WIDE);
}

// `heads` is a constant wherever this is inlined.
INLINE void attend_stretch(const Attention *a, Stretch s, int row, int head, int heads,
                           Softmax *softmax) {
    _Alignas(CACHE_LINE) float scores[MAX_HEADS][STRETCH], fades[MAX_HEADS];
    score(a, s, row, head, heads, scores);
    FOR_UNROLLED (int h = 0; h < heads; h++)
        fades[h] = weigh(softmax + h, scores[h], s.count, a->scale * LOG2_E);
    blend(a, s, row, head, heads, (Weights){(float *)scores, STRETCH, 1, fades});
}

static void attend_heads(const Attention *a, Stretch s, int row, Range heads, Softmax *softmax) {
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
    const Floats factor = splat(total > 0 ? 1 / total : 0);
    float *out = (float *)head_at(a->out, row, head), *end = out + a->value_size;
    for (; out < end; out += LANES) store(out, multiply(load(out), factor));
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

// The row that sees the most cells.
static int longest_of(const Attention *a, Range rows) {
    int longest = rows.first;
    for (int row = rows.first; row < rows.first + rows.count; row++)
        if (a->visible->counts[row] > a->visible->counts[longest]) longest = row;
    return longest;
}

// The queries of a task, one in each lane: its first row's heads, then its second's.
typedef struct {
    int vectors;
    Wide queries[MAX_JOINT_SIZE][MAX_VECTORS];
    Wide scores[STRETCH][MAX_VECTORS];  // and then weights
    Wide tops[MAX_VECTORS], fades[MAX_VECTORS], totals[LANES][MAX_VECTORS];
    _Alignas(CACHE_LINE) float keys[MAX_JOINT_SIZE / HEAD_STEP][GROUP][HEAD_STEP];
} Joint;

INLINE float *lanes_of(Wide vectors[MAX_VECTORS]) { return (float *)vectors; }

// Scores a group of cells for some vectors. Each of `score`'s lanes is a sum of its own here, and
// they are added in pairs, as `store_sums` adds them.
INLINE void score_group(Joint *joint, int key_size, int cell, Range some) {
    Wide waiting[3][GROUP][2];  // the sums of 1, 2 and 4 lanes that have no partner yet
    _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++) {
        Wide sums[GROUP][2] = {0};
        for (int step = 0; step < key_size / HEAD_STEP; step++)
            FOR_UNROLLED (int d = 0; d < HEAD_STEP; d += LANES) {
                const Wide *queries = joint->queries[step * HEAD_STEP + lane + d] + some.first;
                FOR_UNROLLED (int c = 0; c < GROUP; c++) {
                    const Wide key = wide_splat(joint->keys[step][c][lane + d]);
                    FOR_UNROLLED (int v = 0; v < some.count; v++)
                        sums[c][v] = wide_multiply_add(key, queries[v], sums[c][v]);
                }
            }
        int level = 0;
        for (; lane >> level & 1; level++)
            FOR_UNROLLED (int c = 0; c < GROUP; c++)
                FOR_UNROLLED (int v = 0; v < some.count; v++)
                    sums[c][v] = wide_add(waiting[level][c][v], sums[c][v]);
        FOR_UNROLLED (int c = 0; c < GROUP; c++)
            FOR_UNROLLED (int v = 0; v < some.count; v++)
                if (lane < LANES - 1) waiting[level][c][v] = sums[c][v];
                else joint->scores[cell + c][some.first + v] = sums[c][v];
    }
}

static void score_jointly(const Attention *a, Stretch s, Joint *joint) {
    for (int i = 0; i < s.count; i += GROUP) {
        for (int c = 0; c < GROUP; c++) {
            const Half *key = (const Half *)(s.keys + s.cells[i + c] * a->keys.stride);
            prefetch_halves(s.values + s.cells[i + c] * a->values.stride, a->value_size);
            for (int step = 0; step < a->key_size / HEAD_STEP; step++)
                FOR_UNROLLED (int d = 0; d < HEAD_STEP; d += WIDE, key += WIDE)
                    wide_store(joint->keys[step][c] + d, wide_load_halves(key));
        }
        int v = 0;
        for (; v + 2 <= joint->vectors; v += 2) score_group(joint, a->key_size, i, (Range){v, 2});
        if (v < joint->vectors) score_group(joint, a->key_size, i, (Range){v, 1});
    }
}

// Gives a row's queries one value in all the cells from `first` to `end`.
static void fill_cells(Joint *joint, Range lanes, int first, int end, float value) {
    for (int i = first; i < end; i++)
        for (int lane = lanes.first; lane < lanes.first + lanes.count; lane++)
            lanes_of(joint->scores[i])[lane] = value;
}

INLINE int whole_lanes(int count) { return divide_up(count, LANES) * LANES; }

// `weigh` for every query. Row r sees the first counts[r] of the `cells`.
static void weigh_jointly(Joint *joint, const int *counts, int rows, int heads, int cells,
                          float scale) {
    const int end = whole_lanes(cells);
    for (int r = 0; r < rows; r++)
        fill_cells(joint, (Range){r * heads, heads}, counts[r], end, -INFINITY);
    for (int v = 0; v < joint->vectors; v++) {
        Wide top = joint->tops[v];
        for (int i = 0; i < end; i += 2)
            top = wide_larger(top, wide_larger(joint->scores[i][v], joint->scores[i + 1][v]));
        joint->fades[v] = weight_of(joint->tops[v], top, scale);
        joint->tops[v] = top;
        for (int i = 0; i < end; i++)
            joint->scores[i][v] = weight_of(joint->scores[i][v], top, scale);
    }
    for (int r = 0; r < rows; r++)  // minus infinity has a tiny weight, in `weigh`'s padding only
        fill_cells(joint, (Range){r * heads, heads}, whole_lanes(counts[r]), end, 0);
    for (int v = 0; v < joint->vectors; v++) {
        Wide totals[LANES];
        FOR_UNROLLED (int lane = 0; lane < LANES; lane++)
            totals[lane] = wide_multiply(joint->totals[lane][v], joint->fades[v]);
        for (int i = 0; i < end; i += LANES)
            FOR_UNROLLED (int lane = 0; lane < LANES; lane++)
                totals[lane] = wide_add(totals[lane], joint->scores[i + lane][v]);
        FOR_UNROLLED (int lane = 0; lane < LANES; lane++) joint->totals[lane][v] = totals[lane];
    }
}

static void blend_heads(const Attention *a, Stretch s, int row, Range heads, Joint *joint,
                        int lane) {
    const Weights weights = {lanes_of(joint->scores[0]) + lane, 1, MAX_VECTORS * WIDE,
                             lanes_of(joint->fades) + lane};
    switch (heads.count) {
        case 1: return blend(a, s, row, heads.first, 1, weights);
        case 2: return blend(a, s, row, heads.first, 2, weights);
        case 3: return blend(a, s, row, heads.first, 3, weights);
        default: return blend(a, s, row, heads.first, 4, weights);
    }
}

// Whether every row's cells in this stretch are the first of `s`'s. Gives how many each has.
static bool is_shared(const Visible *visible, Stretch s, Range rows, int start, int *counts) {
    for (int r = 0, row = rows.first; r < rows.count; r++, row++) {
        counts[r] = visible->counts[row] > start ? least(visible->counts[row] - start, STRETCH) : 0;
        const int32_t *cells = visible->cells + row * visible->stride + start;
        if (memcmp(cells, s.cells, counts[r] * sizeof *cells)) return false;
    }
    return true;
}

static void begin_jointly(const Attention *a, Range rows, Range heads, Joint *joint) {
    const int count = rows.count * heads.count;
    joint->vectors = divide_up(count, WIDE);
    for (int v = 0; v < joint->vectors; v++) {
        const float *queries[WIDE];
        for (int lane = 0; lane < WIDE; lane++) {
            const int at = least(v * WIDE + lane, count - 1);  // the last query fills its vector
            queries[lane] = (float *)head_at(a->queries, rows.first + at / heads.count,
                                             heads.first + at % heads.count);
        }
        for (int lane = 0; lane < WIDE; lane += 4)
            for (int d = 0; d < a->key_size; d++)
                FOR_UNROLLED (int i = lane; i < lane + 4; i++)
                    lanes_of(joint->queries[d])[v * WIDE + i] = queries[i][d];
        joint->tops[v] = wide_splat(-INFINITY);
        for (int lane = 0; lane < LANES; lane++) joint->totals[lane][v] = wide_splat(0);
    }
}

// Takes the rows through the stretches that they share. Returns the position where it stopped.
static int attend_jointly(const Attention *a, int kv_head, Range rows, Range heads,
                          Softmax softmax[][MAX_HEADS]) {
    const int longest = longest_of(a, rows);
    Joint joint;
    int start = 0, counts[MAX_ROWS];
    for (; start < a->visible->counts[longest]; start += STRETCH) {
        Stretch s = stretch_at(a, kv_head, longest, start, true);
        if (!is_shared(a->visible, s, rows, start, counts)) break;
        if (!start) begin_jointly(a, rows, heads, &joint);
        score_jointly(a, s, &joint);
        weigh_jointly(&joint, counts, rows.count, heads.count, s.count, a->scale * LOG2_E);
        for (int r = 0; r < rows.count; r++, s.cold = false) {
            s.count = counts[r];
            blend_heads(a, s, rows.first + r, heads, &joint, r * heads.count);
        }
    }
    for (int at = 0; start && at < rows.count * heads.count; at++) {
        float totals[LANES];
        for (int lane = 0; lane < LANES; lane++) totals[lane] = lanes_of(joint.totals[lane])[at];
        softmax[at / heads.count][at % heads.count] =
            (Softmax){load(totals), lanes_of(joint.tops)[at]};
    }
    return start;
}

void attend(const Attention *a, int task) {
    // Tasks go by rows first, as in the stages before and after, whose threads have their data.
    const int within = group_parts(a), kv_head = task / within % a->kv_heads;
    Range rows = part_of(a->rows, task / within / a->kv_heads, row_parts(a));
    Range heads = part_of(a->group, task % within, within);
    rows.first += a->first_row;
    heads.first += kv_head * a->group;

    Softmax softmax[MAX_ROWS][MAX_HEADS];
    for (int r = 0; r < rows.count; r++)
        for (int h = 0; h < heads.count; h++)
            begin(a, rows.first + r, heads.first + h, &softmax[r][h]);
    const int steps = a->key_size <= MAX_JOINT_SIZE ? rows.count * heads.count / JOINT_STEP : 0;
    const Range joined = {rows.first, steps * JOINT_STEP / heads.count};
    const int parted = joined.count ? attend_jointly(a, kv_head, joined, heads, softmax) : 0;
    const int32_t *counts = a->visible->counts;
    for (int start = 0, end = counts[longest_of(a, rows)]; start < end; start += STRETCH)
        for (int r = start < parted ? joined.count : 0; r < rows.count; r++) {
            if (start >= counts[rows.first + r]) continue;
            const Stretch s = stretch_at(a, kv_head, rows.first + r, start, r == 0);
            attend_heads(a, s, rows.first + r, heads, softmax[r]);
        }
    for (int r = 0; r < rows.count; r++)
        for (int h = 0; h < heads.count; h++)
            finish(a, rows.first + r, heads.first + h, &softmax[r][h]);
}
