// The kernels against plain arithmetic, on seeded random shapes. It needs only a C library, so it
// also runs under sanitizers and emulators. It prints digests of the results, which every CPU
// must share.
#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "plan.h"
#include "self_test.h"

static uint64_t state = 1, digest = 14695981039346656037u;

static int below(int limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % limit;
}

static float *random_floats(int count) {
    float *x = malloc(count * sizeof *x);
    for (int i = 0; i < count; i++) x[i] = (below(2001) - 1000) / 500.0f;
    return x;
}

static void expect(const char *what, float got, double wanted, double tolerance) {
    if (!(fabs(got - wanted) <= tolerance)) printf("%s: %g, not %g\n", what, got, wanted), exit(1);
    uint32_t bits;
    memcpy(&bits, &got, sizeof bits);
    digest = (digest ^ bits) * 1099511628211u;
}

typedef struct {
    int type, columns, size, first_half, halves;  // of a block, and where its half floats lie
} Layout;

static const Layout LAYOUTS[] = {
    {TYPE_Q4_0, 32, 18, 0, 1},   {TYPE_Q4_1, 32, 20, 0, 2},     {TYPE_Q5_0, 32, 22, 0, 1},
    {TYPE_Q5_1, 32, 24, 0, 2},   {TYPE_Q8_0, 32, 34, 0, 1},     {TYPE_Q4_K, 256, 144, 0, 2},
    {TYPE_Q5_K, 256, 176, 0, 2}, {TYPE_Q6_K, 256, 210, 208, 1},
};

// Extreme weights are all the largest that the type has.
static uint8_t *random_weights(Layout layout, int lines, int columns, bool extreme) {
    const int size = lines * (columns / layout.columns) * layout.size;
    uint8_t *bytes = malloc(size);
    for (int i = 0; i < size; i++)
        bytes[i] = !extreme ? below(256) : layout.type == TYPE_Q8_0 ? 127 : 255;
    for (int block = 0; block < size; block += layout.size)
        for (int i = 0; i < layout.halves; i++)
            bytes[block + layout.first_half + 2 * i + 1] = 0x20 + below(8);
    return bytes;
}

static void check_product(const Matrix *m, const float *x, const float *out) {
    const int columns = m->blocks * BLOCK;
    Activation blocks[m->blocks];
    float line[columns];
    quantise(x, m->blocks, 0, 1, blocks);
    for (int i = 0; i < columns; i++) {
        const Activation *a = &blocks[i / BLOCK];
        expect("quantise", a->q[i % BLOCK] * a->scale, x[i], 0.501 * a->scale);
    }
    for (int index = 0; index < m->lines; index++) {
        matrix_line(m, index, line);
        double sum = 0, size = 0;
        for (int i = 0; i < columns; i++) {
            const double term =
                (double)line[i] * blocks[i / BLOCK].q[i % BLOCK] * blocks[i / BLOCK].scale;
            sum += term, size += fabs(term);
        }
        expect("matmul", out[index], sum, 1e-5 * size);
    }
}

static void check_matmul(Layout layout, int rows, bool extreme) {
    const int lines = 1 + below(20), columns = layout.columns * (1 + below(2));
    uint8_t *weights = random_weights(layout, lines, columns, extreme);
    Matrix *m = aligned_alloc(CACHE_LINE, matrix_size(layout.type, lines, columns));
    matrix_pack(m, layout.type, lines, columns, weights);
    float *x = random_floats(rows * columns), *out = random_floats(rows * lines), alone[lines];
    for (int i = 0; extreme && i < rows * columns; i++) x[i] = i / columns % 2 ? 1 : i % 2 ? -1 : 0;
    matrix_apply(m, x, rows, out);
    for (int row = 0; row < rows; row++) {
        check_product(m, x + row * columns, out + row * lines);
        matrix_apply(m, x + row * columns, 1, alone);
        for (int i = 0; i < lines; i++)
            expect("one row of many", out[row * lines + i], alone[i], 0);
    }
    free(weights), free(m), free(x), free(out);
}

static Heads random_cache(int cells, int heads, int size) {
    float *x = random_floats(cells * heads * size);
    Half *halves = malloc(cells * heads * size * sizeof *halves);
    for (int i = 0; i < cells * heads * size; i += LANES) store_halves(halves + i, load(x + i));
    free(x);
    return (Heads){(char *)halves, heads * size * sizeof(Half), size * sizeof(Half)};
}

static Heads random_heads(int rows, int heads, int size) {
    return (Heads){(char *)random_floats(rows * heads * size), heads * size * sizeof(float),
                   size * sizeof(float)};
}

static void *vector(Heads heads, int index, int head) {
    return heads.data + index * heads.stride + head * heads.head_stride;
}

static void check_head(const Attention *a, int row, int head) {
    const int32_t *cells = a->visible->cells + row * a->visible->stride;
    const float *query = vector(a->queries, row, head), *out = vector(a->out, row, head);
    double total = 0, sums[a->value_size];
    memset(sums, 0, sizeof sums);
    for (int i = 0; i < a->visible->counts[row]; i++) {
        const Half *key = vector(a->keys, cells[i], head / a->group);
        const Half *value = vector(a->values, cells[i], head / a->group);
        double score = 0;
        for (int d = 0; d < a->key_size; d++) score += (double)query[d] * from_half(key[d]);
        const double weight = exp(score * a->scale);
        total += weight;
        for (int d = 0; d < a->value_size; d++) sums[d] += weight * from_half(value[d]);
    }
    for (int d = 0; d < a->value_size; d++) expect("attention", out[d], sums[d] / total, 2e-5);
}

static void attend_all(Attention a, int first_row, int rows) {
    a.first_row = first_row, a.rows = rows;
    for (int task = 0; task < attention_tasks(&a); task++) attend(&a, task);
}

static void check_rows_alone(const Attention *a) {
    const int width = a->kv_heads * a->group * a->value_size;
    for (int row = 0; row < a->rows; row++) {
        float *out = vector(a->out, row, 0), together[width];
        memcpy(together, out, sizeof together);
        attend_all(*a, row, 1);
        for (int i = 0; i < width; i++) expect("one attending row of many", together[i], out[i], 0);
    }
}

// All rows see the same cells at the first `shared` positions.
static void check_attention(int rows, int group, int shared) {
    enum { CELLS = 140 };
    Visible visible;
    visible_init(&visible, rows, CELLS);
    for (int row = 0; row < rows; row++) {
        visible.counts[row] = 1 + below(CELLS);
        for (int i = 0; i < CELLS + 4; i++)  // as many draws as in the first release
            visible.cells[row * visible.stride + i] = below(CELLS);
        memmove(visible.cells + row * visible.stride, visible.cells, shared * sizeof(int32_t));
    }
    Attention a = {.rows = rows, .group = group, .scale = 0.2f, .visible = &visible};
    a.kv_heads = 1 + below(2), a.threads = 1 + below(3);
    a.key_size = HEAD_STEP * (1 + below(4)), a.value_size = HEAD_STEP * (1 + below(4));
    a.queries = random_heads(rows, a.kv_heads * group, a.key_size);
    a.out = random_heads(rows, a.kv_heads * group, a.value_size);
    a.keys = random_cache(CELLS, a.kv_heads, a.key_size);
    a.values = random_cache(CELLS, a.kv_heads, a.value_size);
    attend_all(a, 0, rows);
    for (int row = 0; row < rows; row++)
        for (int head = 0; head < a.kv_heads * group; head++) check_head(&a, row, head);
    if (shared) check_rows_alone(&a);
    free(a.queries.data), free(a.out.data), free(a.keys.data), free(a.values.data);
    visible_free(&visible);
}

static Tensor floats(float *data, int width, int rows) {
    const size_t line = width * sizeof(float);
    return (Tensor){.type = TYPE_F32,
                    .ne = {width, rows, 1, 1},
                    .data = data,
                    .nb = {sizeof(float), line, line * rows, line * rows}};
}

static Tensor node(int op, float *data, Tensor *first, Tensor *second) {
    Tensor t = floats(data, first->ne[0], first->ne[1]);
    t.op = op, t.flags = TENSOR_FLAG_COMPUTE, t.src[0] = first, t.src[1] = second;
    return t;
}

typedef struct {
    CustomOp op;
    int thread, threads;
} Worker;

static void *work(void *data) {
    const Worker *worker = data;
    worker->op.run(NULL, worker->thread, worker->threads, worker->op.data);
    return NULL;
}

// Stands in for llama.cpp: shows the nodes to the hook, then runs the first on every thread.
static void run_graph(Tensor *nodes, int count, int threads, Adapters adapters) {
    Plan *plan = plan_new(64, 64, threads, 0, false);
    plan->shared.by_row = adapters;
    for (int i = 0; i < count; i++) plan_hook(&nodes[i], true, plan);
    pthread_t ids[threads];
    Worker workers[threads];
    for (int i = 0; i < threads; i++) {
        workers[i] = (Worker){.thread = i, .threads = threads};
        memcpy(&workers[i].op, nodes[0].op_params, sizeof(CustomOp));
        pthread_create(&ids[i], NULL, work, &workers[i]);
    }
    for (int i = 0; i < threads; i++) pthread_join(ids[i], NULL);
    plan_free(plan);
}

// silu(norm(x + y) * gains) * y. The norm is written one row further into x's memory, as ggml's
// allocator might, which is safe only once every row of the sum is done.
static void check_small_steps(int rows, int threads) {
    const int width = LANES * (1 + below(9)), size = rows * width;
    float *x = random_floats(size + width), *y = random_floats(size), *gains = random_floats(width);
    float *sum = random_floats(size), *out = random_floats(size), first[size];
    memcpy(first, x, sizeof first);
    Tensor inputs[] = {floats(x, width, rows), floats(y, width, rows), floats(gains, width, 1)},
           nodes[4];
    nodes[0] = node(OP_ADD, sum, &inputs[0], &inputs[1]);
    nodes[1] = node(OP_RMS_NORM, x + width, &nodes[0], NULL);
    nodes[2] = node(OP_MUL, x + width, &nodes[1], &inputs[2]);
    nodes[3] = node(OP_GLU, out, &nodes[2], &inputs[1]);
    nodes[3].op_params[0] = GLU_OP_SWIGLU;
    run_graph(nodes, 4, threads, (Adapters){0});
    for (int start = 0; start < size; start += width) {
        double squares = 0;
        for (int i = start; i < start + width; i++) squares += pow(first[i] + y[i], 2);
        for (int i = start; i < start + width; i++) {
            const double gate = (first[i] + y[i]) / sqrt(squares / width) * gains[i - start];
            expect("small steps", out[i], gate / (1 + exp(-gate)) * y[i], 1e-5);
        }
    }
    free(x), free(y), free(gains), free(sum), free(out);
}

static LowRank random_change(int lines, int columns) {
    const int rank = 1 + below(40), size = divide_up(lines, STRIP) * STRIP * rank;
    uint8_t *weights = random_weights(LAYOUTS[4], rank, columns, false);
    Matrix *a = aligned_alloc(CACHE_LINE, matrix_size(TYPE_Q8_0, rank, columns));
    matrix_pack(a, TYPE_Q8_0, rank, columns, weights);
    free(weights);
    return (LowRank){a, (Half *)random_cache(1, 1, size).data, 0.25f};
}

static void check_adapted_row(const LowRank *change, const float *x, const float *bare, int lines,
                              const float *out) {
    const int rank = change->a->lines;
    float reduced[REDUCED_STRIDE], alone[lines];
    matrix_apply(change->a, x, 1, reduced);
    memcpy(alone, bare, sizeof alone);
    for (int strip = 0; strip * STRIP < lines; strip++)
        add_strip(change, strip, reduced, (Sweep){0, 1}, alone, lines);
    for (int line = 0; line < lines; line++) {
        double sum = bare[line], size = fabs(sum);
        for (int i = 0; i < rank; i++) {
            const Half b = change->b[(line / STRIP * rank + i) * STRIP + line % STRIP];
            const double term = (double)change->scale * from_half(b) * reduced[i];
            sum += term, size += fabs(term);
        }
        expect("adapter", out[line], sum, 1e-5 * size);
        expect("one adapted row of many", out[line], alone[line], 0);
    }
}

// One product, whose rows have an adapter, then none, then another.
static void check_adapters(int rows, int threads) {
    const int lines = 1 + below(50), columns = 2 * BLOCK, first = rows / 3 + 1, last = rows / 2;
    uint8_t *weights = random_weights(LAYOUTS[2], lines, columns, false);
    float *x = random_floats(rows * columns), *out = random_floats(rows * lines), bare[rows][lines];
    const LowRank changes[] = {random_change(lines, columns), random_change(lines, columns)};
    const Segment segments[] = {{&changes[0], 1, 0, first}, {&changes[1], 1, rows - last, last}};
    for (int count = 0; count <= 2; count += 2) {
        Tensor weight = {.type = TYPE_Q5_0, .ne = {columns, lines, 1, 1}, .data = weights};
        Tensor input = floats(x, columns, rows), shape = floats(out, lines, rows);
        Tensor product = node(OP_MUL_MAT, out, &shape, &input);
        product.src[0] = &weight;
        run_graph(&product, 1, threads, (Adapters){segments, count});
        if (!count) memcpy(bare, out, sizeof bare);
    }
    for (int row = 0; row < rows; row++) {
        const float *got = out + row * lines;
        if (row < first || row >= rows - last)
            check_adapted_row(&changes[row >= first], x + row * columns, bare[row], lines, got);
        else
            for (int i = 0; i < lines; i++) expect("bare row", got[i], bare[row][i], 0);
    }
    for (int i = 0; i < 2; i++) free((void *)changes[i].a), free((void *)changes[i].b);
    free(weights), free(x), free(out);
}

// Adds nothing to the digests.
static void check_search(int rows, int count) {
    const int lines = 200 + below(50), columns = 3 * BLOCK;
    uint8_t *weights = random_weights(LAYOUTS[4], lines, columns, false);
    Matrix *m = aligned_alloc(CACHE_LINE, matrix_size(TYPE_Q8_0, lines, columns));
    float *x = random_floats(rows * columns), plain[rows][lines], out[rows][lines], logits[lines];
    matrix_pack(m, TYPE_Q8_0, lines, columns, weights);
    matrix_apply(m, x, rows, *plain);
    matrix_pack_output(m, TYPE_Q8_0, lines, columns, weights);
    matrix_apply(m, x, rows, *out);
    if (m->format.shape != SPLIT || memcmp(out, plain, sizeof out)) puts("split matrix"), exit(1);

    Activation exact[rows * m->blocks], raised[rows * m->blocks];
    const OutputLayer layer = {m, 1, *out, rows, exact, raised};
    for (int row = 0; row < rows; row++) {
        quantise(x + row * columns, m->blocks, row, rows, exact);
        raise_row(&layer, row);
    }
    for (int pair = 0; pair < pair_count(m); pair++)
        for (int i = 0; i < sweep_count(rows); i++)
            bound_pair(&layer, pair, sweep_at(rows, i), sweep_at(rows, i), NULL);
    for (int row = 0; row < rows; row++) {
        int64_t tokens[lines];
        const int found =
            search_row(&layer, row, NULL, &(Query){count, INFINITY, NULL, 0, tokens, logits});
        for (int line = 0; line < lines; line++) {
            int better = 0, at = 0;
            for (int i = 0; i < lines; i++) better += plain[row][i] > plain[row][line];
            while (at < found && tokens[at] != line) at++;
            const bool right = at < found ? logits[at] == plain[row][line] : better >= count;
            if (!right || out[row][line / WIDE] < plain[row][line]) puts("search"), exit(1);
        }
    }
    free(weights), free(m), free(x);
}

int main(void) {
    static const int ROWS[] = {1, 2, 3, 4, 7, 17, 33};
    for (int i = 0; i < 7; i++) {
        for (int type = 0; type < 8; type++) check_matmul(LAYOUTS[type], ROWS[i], i == 1);
        check_attention(ROWS[i], 7 - i, 0);
        check_small_steps(ROWS[i], 1 + i % 4);
    }
    printf("%016" PRIx64 " ", digest);
    for (int i = 0; i < 7; i++) check_adapters(ROWS[i], 1 + i % 4);
    for (int i = 0; i < 7; i++) check_search(ROWS[i], 1 + i);
    printf("%016" PRIx64 " %016" PRIx64 "\n", digest, kernels_digest());
    for (int group = 1; group <= 4; group++) {
        check_attention(16, group, 140);  // as in a prompt
        check_attention(13, group, 70);   // as in a tree of drafts
    }
}
