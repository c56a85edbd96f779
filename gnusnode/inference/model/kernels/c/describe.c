// Checks each node before it is adopted. No check may depend on the number of rows: a node that
// changed hands with the batch would round differently.
#include "plan.h"

static float float_param(const Tensor *node, int index) {
    float value;
    memcpy(&value, &node->op_params[index], sizeof value);
    return value;
}

static int64_t elements(const Tensor *t) { return t->ne[0] * t->ne[1] * t->ne[2] * t->ne[3]; }

static bool same_shape(const Tensor *a, const Tensor *b) {
    return !memcmp(a->ne, b->ne, sizeof a->ne);
}

// Whether the first `dimensions` have no gaps.
static bool dense(const Tensor *t, size_t element_size, int dimensions) {
    for (int d = 0; d < dimensions; element_size *= t->ne[d++])
        if (t->ne[d] > 1 && t->nb[d] != element_size) return false;
    return true;
}

// The bytes between rows of `width` floats; 0 if a row has gaps, or they are unevenly spaced.
static size_t row_stride(const Tensor *t, int64_t width) {
    if (dense(t, sizeof(float), 4)) return width * sizeof(float);
    int d = 0;
    int64_t inner = 1, rows = 1;
    while (inner < width) inner *= t->ne[d++];
    if (inner != width || !dense(t, sizeof(float), d)) return 0;
    size_t stride = 0;
    for (; d < 4; rows *= t->ne[d++]) {
        if (rows == 1) stride = t->nb[d];
        else if (t->ne[d] > 1 && t->nb[d] != rows * stride) return 0;
    }
    return stride;
}

static bool float_rows(const Tensor *t, int rows, Span *span) {
    if (!t || t->type != TYPE_F32 || t->ne[0] % LANES) return false;
    const int64_t width = elements(t) / rows;
    const size_t size = width * sizeof(float), stride = row_stride(t, width);
    *span = (Span){t->data, stride, (rows - 1) * stride + size};
    return stride >= size;
}

static bool index_rows(const Tensor *t, int type, int rows, Span *span) {
    const size_t size = type == TYPE_I64 ? sizeof(int64_t) : sizeof(int32_t);
    *span = (Span){t->data, size, rows * size};
    return t->type == type && t->ne[0] == rows && elements(t) == rows && dense(t, size, 1);
}

// A step from src[0] to a result of the same shape.
static bool rowwise(const Tensor *node, Kind kind, int rows, Step *step) {
    *step = (Step){.kind = kind, .rows = rows, .width = elements(node) / rows, .unit = node->ne[0]};
    return same_shape(node, node->src[0]) && float_rows(node, rows, &step->out) &&
           float_rows(node->src[0], rows, &step->in[0]);
}

// One for each token, or for each head where there are gaps between heads. A recurrent layer counts
// its tokens in two dimensions: by position and by sequence.
static int outer_rows(const Tensor *node) {
    const int outer = node->ne[2] * node->ne[3];
    return outer > 1 && dense(node->src[0], sizeof(float), 2) ? outer : outer * node->ne[1];
}

static bool describe_binary(const Tensor *node, Kind kind, Step *step) {
    const Tensor *other = node->src[1];
    if (!other || !rowwise(node, kind, outer_rows(node), step)) return false;
    if (same_shape(node, other)) return float_rows(other, step->rows, &step->in[1]);
    if (elements(other) != step->unit || other->ne[0] != step->unit) return false;
    const bool fits = float_rows(other, 1, &step->in[1]);
    step->in[1].stride = 0;
    return fits;
}

static bool describe_norm(const Tensor *node, Step *step) {
    const bool fits = rowwise(node, STEP_NORMALISE, outer_rows(node), step);
    step->epsilon = float_param(node, 0);
    return fits;
}

float scale_factor(const Tensor *node) {
    const bool biased = float_param(node, 1) != 0;
    return node->op == OP_SCALE && !biased ? float_param(node, 0) : 0;
}

static bool describe_scale(const Tensor *node, Step *step) {
    const bool fits = rowwise(node, STEP_SCALE, outer_rows(node), step);
    step->factor = scale_factor(node);
    return fits && step->factor;
}

static bool same_angles(const Angles *a, const Angles *b) {
    return a->positions == b->positions && a->divisors == b->divisors && a->size == b->size &&
           a->split == b->split && a->base == b->base && a->stretch == b->stretch &&
           a->gain == b->gain;
}

static const Angles *share_angles(Plan *plan, Angles wanted) {
    for (int i = 0; i < plan->angles_count; i++)
        if (same_angles(&plan->angles[i], &wanted)) return &plan->angles[i];
    if (plan->angles_count == MAX_KINDS) return NULL;
    Angles *angles = &plan->angles[plan->angles_count++];
    wanted.table = angles->table;
    *angles = wanted;
    return angles;
}

static bool describe_rotation(Plan *plan, const Tensor *node, Step *step) {
    const int size = node->op_params[1], mode = node->op_params[2], rows = node->ne[2];
    const bool yarn = float_param(node, 7) != 0, offset = node->op_params[15] != 0;
    Span positions;
    if (yarn || offset || (mode != ROPE_TYPE_NORMAL && mode != ROPE_TYPE_NEOX)) return false;
    if (size != node->ne[0] || size % (2 * LANES) || size > MAX_ROTARY) return false;
    if (rows > plan->max_rows || node->ne[3] != 1) return false;
    if (!rowwise(node, STEP_ROTATE, rows, step)) return false;
    // The survey reads both before any node has run.
    if (node->src[1]->op != OP_NONE || node->src[1]->src[0]) return false;
    if (node->src[2] && node->src[2]->src[0]) return false;
    if (!index_rows(node->src[1], TYPE_I32, rows, &positions)) return false;
    step->angles = share_angles(plan, (Angles){.positions = node->src[1],
                                               .divisors = node->src[2],
                                               .size = size,
                                               .split = mode == ROPE_TYPE_NEOX,
                                               .base = float_param(node, 5),
                                               .stretch = float_param(node, 6),
                                               .gain = float_param(node, 8)});
    return step->angles;
}

static bool describe_store(Plan *plan, const Tensor *node, Step *step) {
    const Tensor *x = node->src[0];
    if (node->type != TYPE_F16 || node->ne[2] * node->ne[3] != 1 || x->ne[2] != 1) return false;
    *step = (Step){.kind = STEP_CACHE,
                   .rows = x->ne[1],
                   .width = x->ne[0],
                   .cell_size = node->nb[1],
                   .out = {node->data, 0, node->ne[1] * node->nb[1]}};
    if (!float_rows(x, step->rows, &step->in[0]) || !dense(node, sizeof(Half), 1)) return false;
    if (!index_rows(node->src[1], TYPE_I64, step->rows, &step->in[1])) return false;
    plan->stores[0] = plan->stores[1];
    plan->stores[1] = node;
    return true;
}

static const Matrix *matrix_of(Plan *plan, Tensor *t) {
    const bool weight = t->op == OP_NONE && !t->src[0] && !t->view_src && t->ne[2] * t->ne[3] == 1;
    // An adapter that llama.cpp applies is not in the model's file, and may be freed.
    return weight && !strstr(t->name, ".lora_") ? packed_weight(plan, t) : NULL;
}

static bool describe_matrix(Plan *plan, const Tensor *node, Kind kind, Step *step) {
    const int rows = node->ne[1] * node->ne[2];
    const size_t stride = node->ne[0] * sizeof(float);
    *step = (Step){.kind = kind,
                   .rows = rows,
                   .width = node->ne[0],
                   .out = {node->data, stride, rows * stride}};
    if (node->type != TYPE_F32 || node->ne[3] != 1 || !dense(node, sizeof(float), 3)) return false;
    const bool fits = kind == STEP_LOOK_UP
                          ? index_rows(node->src[1], TYPE_I32, rows, &step->in[0])
                          : rows <= plan->max_rows && float_rows(node->src[1], rows, &step->in[0]);
    return fits && (step->matrix = matrix_of(plan, node->src[0]));
}

static const Visible *share_visible(Plan *plan, const Tensor *node, int rows) {
    const Tensor *keys = node->src[1], *mask = node->src[3], *columns = node->src[5];
    for (int i = 0; i < plan->visible_count; i++)
        if (plan->visible[i].mask == mask && plan->visible[i].columns == columns)
            return &plan->visible[i];

    if (plan->visible_count == MAX_KINDS || mask->type != TYPE_F16 || mask->src[0]) return NULL;
    if (!dense(mask, sizeof(Half), 4) || mask->ne[2] != 1 || mask->ne[1] * mask->ne[3] != rows)
        return NULL;
    if (mask->ne[0] > plan->cells || (columns && !dense(columns, sizeof(int32_t), 2))) return NULL;
    for (int i = 0; i < 2; i++) {
        const Tensor *store = plan->stores[i];
        if (!store || store->data != keys->data || store->ne[1] > plan->cells) continue;
        if (store->src[1]->ne[0] != rows || store->src[1]->src[0]) continue;
        Visible *visible = &plan->visible[plan->visible_count++];
        visible->mask = mask;
        visible->columns = columns;
        visible->written = store->src[1];
        return visible;
    }
    return NULL;
}

static bool cached_heads(const Tensor *t) {
    return t->type == TYPE_F16 && t->nb[0] == sizeof(Half) && t->ne[0] % HEAD_STEP == 0 &&
           t->ne[3] == 1;
}

static Heads heads_of(const Tensor *t) { return (Heads){t->data, t->nb[1], t->nb[2]}; }

static bool describe_attention(Plan *plan, const Tensor *node, Step *step) {
    const Tensor *q = node->src[0], *k = node->src[1], *v = node->src[2];
    const int rows = q->ne[1] * q->ne[3];
    const bool alibi = float_param(node, 1) != 0, capped = float_param(node, 2) != 0,
               sinks = node->src[4];
    if (alibi || capped || sinks || !node->src[3] || float_param(node, 0) <= 0) return false;
    if (!cached_heads(k) || !cached_heads(v) || k->ne[2] != v->ne[2] || q->ne[2] % k->ne[2])
        return false;
    if (q->type != TYPE_F32 || q->nb[0] != sizeof(float) || !dense(node, sizeof(float), 4))
        return false;
    if (q->ne[3] > 1 && q->nb[3] != q->ne[1] * q->nb[1]) return false;
    if (rows > plan->max_rows || plan->attention_count == MAX_LAYERS) return false;
    const Visible *visible = share_visible(plan, node, rows);
    if (!visible) return false;

    Attention *attention = &plan->attentions[plan->attention_count++];
    *attention = (Attention){.queries = heads_of(q),
                             .keys = heads_of(k),
                             .values = heads_of(v),
                             .out = {node->data, node->nb[2], node->nb[1]},
                             .kv_heads = k->ne[2],
                             .group = q->ne[2] / k->ne[2],
                             .key_size = k->ne[0],
                             .value_size = v->ne[0],
                             .threads = plan->threads,
                             .scale = float_param(node, 0),
                             .visible = visible};
    *step = (Step){.kind = STEP_ATTEND, .rows = rows, .attention = attention};
    return true;
}

bool describe(Plan *plan, const Tensor *node, Step *step) {
    switch (node->op) {
        case OP_GET_ROWS: return describe_matrix(plan, node, STEP_LOOK_UP, step);
        case OP_MUL_MAT: return describe_matrix(plan, node, STEP_MATMUL, step);
        case OP_ADD: return describe_binary(node, STEP_ADD, step);
        case OP_MUL: return describe_binary(node, STEP_MULTIPLY, step);
        case OP_GLU:
            return node->op_params[0] == GLU_OP_SWIGLU && describe_binary(node, STEP_GATE, step);
        case OP_SCALE: return describe_scale(node, step);
        case OP_RMS_NORM: return describe_norm(node, step);
        case OP_ROPE: return describe_rotation(plan, node, step);
        case OP_SET_ROWS: return describe_store(plan, node, step);
        case OP_FLASH_ATTN_EXT: return describe_attention(plan, node, step);
        default: return false;
    }
}
