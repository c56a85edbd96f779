// A plan's memory, and the hook through which it takes nodes over.
#include "plan.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { FLAG_SEEN = 1 << 24, HUGE_PAGE = 2 << 20 };

static bool reserve_arena(Plan *plan, size_t weight_bytes) {
    // K-quants grow by a ninth when packed. Pages that are never touched cost nothing.
    const size_t size = (weight_bytes + weight_bytes / 4) / HUGE_PAGE * HUGE_PAGE + 2 * HUGE_PAGE;
    void *arena = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (arena == MAP_FAILED) return false;
#ifdef MADV_HUGEPAGE
    madvise(arena, size, MADV_HUGEPAGE);
#endif
    plan->arena = arena;
    plan->arena_size = size;
    return true;
}

Plan *plan_new(int max_rows, int cells, int threads, size_t weight_bytes, bool mapped) {
    Plan *plan = threads <= MAX_THREADS ? aligned_alloc(CACHE_LINE, sizeof *plan) : NULL;
    if (!plan) return NULL;
    memset(plan, 0, sizeof *plan);
    plan->max_rows = max_rows;
    plan->cells = cells;
    plan->threads = threads;
    plan->mapped = mapped;
    plan->series_start = -1;
    plan->stages = calloc(MAX_STAGES, sizeof(Stage));
    const size_t activations = (size_t)max_rows * (MAX_COLUMNS / BLOCK);
    plan->activations = aligned_alloc(CACHE_LINE, 2 * activations * sizeof(Activation));
    plan->reduced =
        aligned_alloc(CACHE_LINE, sizeof(float) * MAX_STEPS * max_rows * REDUCED_STRIDE);
    bool whole =
        plan->stages && plan->activations && plan->reduced && reserve_arena(plan, weight_bytes);
    for (int i = 0; i < MAX_KINDS; i++) {
        plan->angles[i].table = calloc((size_t)max_rows * 2 * MAX_ROTARY, sizeof(float));
        whole = whole && plan->angles[i].table && visible_init(&plan->visible[i], max_rows, cells);
    }
    if (whole)
        plan->output = (OutputLayer){
            .factor = 1, .exact = plan->activations, .raised = plan->activations + activations};
    else plan_free(plan);
    return whole ? plan : NULL;
}

void plan_free(Plan *plan) {
    for (int i = 0; i < MAX_KINDS; i++) {
        free(plan->angles[i].table);
        visible_free(&plan->visible[i]);
    }
    if (plan->arena) munmap(plan->arena, plan->arena_size);
    free(plan->stages);
    free(plan->activations);
    free(plan->reduced);
    free(plan);
}

void release_pages(const void *data, size_t size) {
    const uintptr_t page = sysconf(_SC_PAGESIZE), start = (uintptr_t)data;
    const uintptr_t first = (start + page - 1) / page * page, end = (start + size) / page * page;
    if (first < end) madvise((void *)first, end - first, MADV_DONTNEED);
}

// llama.cpp fills the KV cache and recurrent states with zeros, which makes all of them resident.
// Released before their first write, they take memory only for the cells and states that are used.
static void release_new_cache(Tensor *cache) {
    if (!cache || cache->flags & FLAG_SEEN || cache->op != OP_NONE || cache->src[0]) return;
    const char *name = cache->name;  // cache_k_l0, and the same with v, r or s
    if (strncmp(name, "cache_", 6) || !memchr("kvrs", name[6], 4) || strncmp(name + 7, "_l", 2))
        return;
    cache->flags |= FLAG_SEEN;
    release_pages(cache->data, cache->nb[3] * cache->ne[3]);
}

// A model with tied weights has only the second.
static bool is_output(const Tensor *weight) {
    return !strcmp(weight->name, "output.weight") || !strcmp(weight->name, "token_embd.weight");
}

const Matrix *packed_weight(Plan *plan, Tensor *weight) {
    if (weight->extra) return weight->extra;
    const int64_t columns = weight->ne[0], lines = weight->ne[1];
    if (columns > MAX_COLUMNS || lines > INT32_MAX / 2) return NULL;
    const size_t size = matrix_size(weight->type, lines, columns);
    if (!size || size > plan->arena_size - plan->shared.packed) return NULL;
    weight->extra = plan->arena + plan->shared.packed;
    plan->shared.packed += size;
    if (is_output(weight))
        matrix_pack_output(weight->extra, weight->type, lines, columns, weight->data);
    else matrix_pack(weight->extra, weight->type, lines, columns, weight->data);
    if (plan->mapped) release_pages(weight->data, lines * weight->nb[1]);
    return weight->extra;
}

int plan_weight_index(const Plan *plan, const char *name) {
    for (int i = 0; i < plan->weight_count; i++)
        if (!strcmp(plan->weights[i]->name, name)) return i;
    return -1;
}

int plan_search(const Plan *plan, int row, const Query *query) {
    const uint8_t *const *masks = plan->shared.masks;
    return search_row(&plan->output, row, masks ? masks[row] : NULL, query);
}

static int list_weight(Plan *plan, const Tensor *weight) {
    for (int i = 0; i < plan->weight_count; i++)
        if (plan->weights[i] == weight) return i;
    if (plan->weight_count == MAX_WEIGHTS) return -1;
    plan->weights[plan->weight_count] = weight;
    return plan->weight_count++;
}

static void begin_pass(Plan *plan, bool same_graph) {
    plan->ran = false;
    atomic_store(&plan->finished.value, 0);
    for (int i = 0; i < plan->threads; i++) atomic_store(&plan->claimed[i].value, 0);
    if (same_graph) return count_tasks(plan, plan->stages);
    plan->stage_count = plan->angles_count = plan->visible_count = plan->attention_count = 0;
    plan->series_start = -1;
    plan->quantised = plan->stores[0] = plan->stores[1] = plan->output_node = NULL;
    plan->output.matrix = NULL;
    plan->output.factor = 1;
    plan->shared.hidden = NULL;
    plan->shared.declined = 0;
}

static bool does_nothing(const Tensor *node) {
    const int op = node->op;
    return op == OP_NONE || op == OP_RESHAPE || op == OP_VIEW || op == OP_PERMUTE ||
           op == OP_TRANSPOSE || !(node->flags & TENSOR_FLAG_COMPUTE) || !node->ne[0] ||
           !node->ne[1] || !node->ne[2] || !node->ne[3];
}

static void adopt(Plan *plan, Tensor *node, Step *step) {
    node->op = OP_NONE;
    if (plan->series_start < 0) {
        plan->series_start = plan->stage_count;
        const CustomOp op = {run_stages, -1, &plan->stages[plan->series_start]};
        node->op = OP_CUSTOM;
        memcpy(node->op_params, &op, sizeof op);
    }
    if (!plan->stage_count) schedule(plan, &(Step){.kind = STEP_SURVEY});
    if (step->kind == STEP_MATMUL) {
        step->need = is_output(node->src[0]) ? NEED_ALLOWED : NEED_ALL;
        step->weight = list_weight(plan, node->src[0]);
    }
    if (step->kind == STEP_MATMUL && plan->quantised != node->src[1]) {
        plan->quantised = node->src[1];
        schedule(plan, &(Step){.kind = STEP_QUANTISE,
                               .rows = step->rows,
                               .width = step->matrix->blocks * BLOCK,
                               .need = step->need,
                               .in = {step->in[0]}});
    }
    Step *scheduled = schedule(plan, step);
    if (step->need == NEED_ALLOWED) {
        plan->output_node = node;
        plan->output_step = scheduled;
    }
}

// The graph's result is the output layer's product times `factor`, so a bound on one bounds the
// other. The product's step then makes the result itself.
static void end_with_output(Plan *plan, float factor) {
    const Matrix *matrix = plan->output_step->matrix;
    plan->output.matrix = matrix->format.shape == SPLIT ? matrix : NULL;
    plan->output.factor = factor;
    plan->output.logits = plan->shared.logits;
    plan->output_step->out.data = (char *)plan->shared.logits;
}

static void decline(Plan *plan, const Tensor *node) {
    const int op = node->op;
    plan->shared.declined += op == OP_MUL_MAT || op == OP_MUL_MAT_ID || op == OP_FLASH_ATTN_EXT;
    plan->series_start = -1;
}

bool plan_hook(Tensor *node, bool ask, void *data) {
    (void)ask;
    Plan *plan = data;
    const bool seen = node->flags & FLAG_SEEN;  // llama.cpp keeps its graph while the shapes last
    if (plan->ran) begin_pass(plan, seen);
    if (seen) return false;
    node->flags |= FLAG_SEEN;
    if (!strcmp(node->name, "result_norm")) plan->shared.hidden = node->data;
    release_new_cache(node->view_src);
    if (node->op == OP_GET_ROWS && !strcmp(node->src[1]->name, "out_ids"))
        spare_unscored(plan, node->src[0]);
    if (does_nothing(node)) return false;
    const bool result = plan->shared.logits && !strcmp(node->name, "result_output");
    if (result) node->data = plan->shared.logits;
    const float factor = scale_factor(node);
    const bool shrinks = factor > 0 && factor <= 1;  // which keeps the order, and cannot overflow
    if (result && shrinks && node->src[0] == plan->output_node) {
        node->op = OP_NONE;
        end_with_output(plan, factor);
        return false;
    }

    Step step;
    if (plan->stage_count + 4 <= MAX_STAGES && describe(plan, node, &step))
        adopt(plan, node, &step);
    else decline(plan, node);
    if (result && node == plan->output_node) end_with_output(plan, 1);
    return false;  // true would stop the graph at this node
}
