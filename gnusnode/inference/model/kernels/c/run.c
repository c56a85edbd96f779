// Runs stages on llama.cpp's threads. Each thread works through its own share of a stage's tasks,
// which keeps its reads in sequence, and then helps with the others'. A stage ends when its tasks
// are done, so nobody waits for a thread that is slow or has lost its core between tasks.
#include <math.h>
#include <sched.h>

#include "plan.h"

enum { SPINS_BEFORE_YIELD = 2048, PREFETCH_LIMIT = 128 << 10, CLAIM_DIVISOR = 3, STAGES_AHEAD = 3 };

typedef struct {
    const Step *step;
    Sweep sweep;
    int pair;
} Product;

// Weights that a waiting thread pulls into its cache, so that memory is never idle.
typedef struct {
    uintptr_t next, end;
} Prefetch;

// Tasks go sweep by sweep, so in a long pass a thread has the same rows in every stage.
static Product product_at(const Stage *stage, int task) {
    const Step *step = stage->steps;
    Sweep sweep = {0, step->live};
    if (step->live > MAX_SWEEP) {
        const int pairs = stage->tasks / sweep_count(step->live);
        sweep = sweep_at(step->live, task / pairs);
        task %= pairs;
    }
    for (; task >= pair_count(step->matrix); step++) task -= pair_count(step->matrix);
    return (Product){step, sweep, task};
}

static float *reduced_for(const Stage *products, const Step *step) {
    const Plan *plan = products->plan;
    return plan->reduced + (step - products->steps) * plan->max_rows * REDUCED_STRIDE;
}

static void reduce(const Stage *products, int task) {
    for (const Step *step = products->steps;; step++) {
        const Adapters *adapters = adapters_of(products->plan, step);
        for (int i = 0; i < adapters->count; i++) {
            const Segment *segment = &adapters->segments[i];
            const int tasks = reduce_tasks(step, segment);
            if (task >= tasks) {
                task -= tasks;
                continue;
            }
            const Matrix *a = change_of(segment, step->weight)->a;
            const Sweep sweep = sweep_at(step->live, task / pair_count(a));
            const Sweep part = overlap(segment, sweep);
            if (part.rows > 0)
                multiply_pair(a, task % pair_count(a), products->plan->activations, sweep, part,
                              reduced_for(products, step), REDUCED_STRIDE);
            return;
        }
    }
}

static void multiply_part(const Stage *stage, Product product, Sweep part) {
    const Step *step = product.step;
    const Adapters *adapters = adapters_of(stage->plan, step);
    const Segment *segments = adapters->segments;
    const LowRank *change;
    const int first = product.pair * (PAIR / STRIP);
    const int end = least(first + PAIR / STRIP, divide_up(step->width, STRIP));
    float *out = (float *)step->out.data;
    for (int i = 0; i < adapters->count; i++)
        if ((change = change_of(&segments[i], step->weight))) prefetch_strips(change, first, end);
    multiply_pair(step->matrix, product.pair, stage->plan->activations, product.sweep, part, out,
                  step->width);
    for (int i = 0; i < adapters->count; i++)
        if ((change = change_of(&segments[i], step->weight)))
            for (int strip = first; strip < end; strip++)
                add_strip(change, strip, reduced_for(stage, step), overlap(&segments[i], part), out,
                          step->width);
}

// The output layer's input is quantised. Decides whether this row of it is bounded.
static void choose_bounded(Plan *plan, int row) {
    Shared *pass = &plan->shared;
    if (!plan->output.matrix || row >= MAX_BOUNDED || !(pass->may_bound >> row & 1)) return;
    for (int i = 0; i < pass->by_scored.count; i++) {
        const Segment *segment = &pass->by_scored.segments[i];
        const bool covers = overlap(segment, (Sweep){row, 1}).rows > 0;
        if (covers && change_of(segment, plan->output_step->weight)) return;
    }
    if (raise_row(&plan->output, row)) atomic_fetch_or(&pass->bounded, 1ull << row);
}

enum { ALLOWED = 1, BOUNDED = 2 };

// What a row wants of a pair of the output layer.
static int wants(const Shared *pass, int row, int pair) {
    const uint8_t *mask = pass->masks ? pass->masks[row] : NULL;
    const int band = pair * MAX_BANDS;
    const bool allowed = allowed_in(mask, band) || allowed_in(mask, band + 1);
    return ALLOWED * allowed + BOUNDED * (row < MAX_BOUNDED && pass->bounded >> row & 1);
}

// Bounds or multiplies a pair. Where nothing is allowed, its bounds or its logits are -infinity.
static void output_part(const Stage *stage, Product product, Sweep part, int wanted) {
    const Plan *plan = stage->plan;
    if (wanted == (ALLOWED | BOUNDED))
        return bound_pair(&plan->output, product.pair, product.sweep, part, plan->shared.masks);
    if (wanted == ALLOWED) multiply_part(stage, product, part);
    const int width = product.step->width, size = wanted & BOUNDED ? MAX_BANDS : PAIR;
    const int first = product.pair * size, end = least(first + size, width);
    const float factor = plan->output.factor;
    for (int row = part.first; row < part.first + part.rows; row++) {
        float *out = (float *)product.step->out.data + (size_t)row * width;
        if (!(wanted & ALLOWED))
            for (int i = first; i < end; i++) out[i] = -INFINITY;
        else if (factor != 1)
            for (int i = first; i < end; i++) out[i] *= factor;
    }
}

// Takes together each unbroken series of rows that want the same.
static void run_output(const Stage *stage, Product product) {
    const Shared *pass = &stage->plan->shared;
    const int end = product.sweep.first + product.sweep.rows;
    for (int first = product.sweep.first, row; first < end; first = row) {
        const int wanted = wants(pass, first, product.pair);
        for (row = first + 1; row < end && wants(pass, row, product.pair) == wanted;) row++;
        output_part(stage, product, (Sweep){first, row - first}, wanted);
    }
}

static void run_product(const Stage *stage, Product product) {
    const Step *step = product.step;
    if (step->need == NEED_ALLOWED) return run_output(stage, product);
    const int first = step->first > product.sweep.first ? step->first : product.sweep.first;
    const Sweep part = {first, product.sweep.first + product.sweep.rows - first};
    if (part.rows > 0) multiply_part(stage, product, part);
}

static void survey(Plan *plan) {
    for (Angles *a = plan->angles; a < plan->angles + plan->angles_count; a++)
        angles_survey(a, live_rows(plan, a->positions->ne[0]));
    for (Visible *v = plan->visible; v < plan->visible + plan->visible_count; v++)
        visible_survey(v, live_rows(plan, v->written->ne[0]));
    if (plan->output.matrix) plan->output.rows = plan->output_step->live;
    plan->shared.bounded = 0;
    plan->ran = true;
}

static void run_task(const Stage *stage, int task) {
    Plan *plan = stage->plan;
    switch (stage->steps->kind) {
        case STEP_SURVEY: survey(plan); break;
        case STEP_ATTEND: attend(stage->steps->attention, task); break;
        case STEP_REDUCE: reduce(stage + 1, task); break;
        case STEP_MATMUL: run_product(stage, product_at(stage, task)); break;
        default:
            for (const Step *step = stage->steps; step < stage->steps + stage->count; step++) {
                if (task >= step->first) run_row(step, task, plan->activations);
                if (step->need == NEED_ALLOWED) choose_bounded(plan, task);
            }
    }
}

static int share_start(const Stage *stage, int thread, int threads) {
    return divide_up(stage->tasks * thread, threads);
}

// Returns how many tasks this thread took from `owner`'s share.
static int run_share(const Stage *stage, int owner, int threads) {
    atomic_int *claimed = &stage->plan->claimed[owner].value;
    const int first = stage->first_task + share_start(stage, owner, threads);
    const int end = stage->first_task + share_start(stage, owner + 1, threads);
    int done = 0;
    for (int seen = atomic_load_explicit(claimed, memory_order_relaxed);
         seen < end && first < end;) {
        const int task = seen > first ? seen : first;
        // A claim waits for all of the thread's stores, so it takes a part of what is left.
        const int next = task + divide_up(end - task, CLAIM_DIVISOR);
        if (!atomic_compare_exchange_weak(claimed, &seen, next)) continue;
        for (seen = task; seen < next; seen++, done++) run_task(stage, seen - stage->first_task);
    }
    return done;
}

static Prefetch weights_after(const Stage *stage, int thread, int threads) {
    while (!stage->last) {
        if ((++stage)->steps->kind != STEP_MATMUL || !stage->tasks) continue;
        const Product product =
            product_at(stage, least(share_start(stage, thread, threads), stage->tasks - 1));
        const uintptr_t start = (uintptr_t)band_at(product.step->matrix, product.pair * MAX_BANDS);
        return (Prefetch){start, start + PREFETCH_LIMIT};
    }
    return (Prefetch){0, 0};
}

// In a short pass, other threads have just written most of them. This asks for all at once.
static void prefetch_activations(const Stage *stage) {
    const Step *step = stage->steps;
    const size_t count = step->live <= MAX_SWEEP ? step->live * step->matrix->blocks : 0;
    prefetch_range(stage->plan->activations, count * sizeof(Activation));
}

// The weights push all else out of the caches, so each stage would begin with a chain of misses.
static void prefetch_after(const Stage *stage) {
    const Plan *plan = stage->plan;
    if (stage - plan->stages + STAGES_AHEAD >= plan->stage_count) return;
    prefetch_range(stage + STAGES_AHEAD, sizeof *stage);
    for (const Step *step = stage[1].steps; step < stage[1].steps + stage[1].count; step++) {
        const Span gains = step->in[1];
        if (step->kind == STEP_MULTIPLY && !gains.stride) prefetch_range(gains.data, gains.size);
        if (step->kind == STEP_MATMUL) prefetch_range(step->matrix, sizeof(Matrix));
        if (step->kind == STEP_ATTEND) prefetch_range(step->attention, sizeof(Attention));
    }
}

static void wait_for(const Stage *stage, Prefetch *prefetch) {
    const atomic_int *finished = &stage->plan->finished.value;
    const int end = stage->first_task + stage->tasks;
    for (int spins = 0; atomic_load_explicit(finished, memory_order_acquire) < end;) {
        if (prefetch->next < prefetch->end) {
            for (int i = 0; i < 4; i++, prefetch->next += CACHE_LINE)
                __builtin_prefetch((const void *)prefetch->next, 0, 2);
        } else if (spins < SPINS_BEFORE_YIELD) {
            spins++;
            relax();
        } else {
            sched_yield();
        }
    }
}

void run_stages(Tensor *node, int thread, int threads, void *first_stage) {
    (void)node;
    Prefetch prefetch = {0, 0};
    for (const Stage *stage = first_stage;; stage++) {
        prefetch_after(stage);
        if (!stage->tasks && !stage->last) continue;
        if (stage->steps->kind == STEP_MATMUL) prefetch_activations(stage);
        int done = 0;
        for (int i = 0; i < threads; i++) done += run_share(stage, (thread + i) % threads, threads);
        if (done)
            atomic_fetch_add_explicit(&stage->plan->finished.value, done, memory_order_release);
        if (stage->last) return;  // llama.cpp's barrier follows
        if (stage->steps->kind == STEP_MATMUL) prefetch = weights_after(stage, thread, threads);
        wait_for(stage, &prefetch);
    }
}
