// The small steps between the matrices. They are here so that threads need not meet after each.
#include <math.h>

#include "step.h"

INLINE void *row_at(Span span, int row) { return span.data + row * span.stride; }

INLINE Wide combined(Kind kind, Wide x, Wide y) {
    if (kind == STEP_ADD) return wide_add(x, y);
    return wide_multiply(kind == STEP_GATE ? wide_silu(x) : x, y);
}

// `kind` is a constant wherever this is inlined. STEP_SCALE has one number for `y`.
INLINE void combine(Kind kind, const float *x, const float *y, int size, float *out) {
    const bool one = kind == STEP_SCALE;
    const Wide first = wide_splat(*y);
    int i = 0;
    for (; i + WIDE <= size; i += WIDE)
        wide_store(out + i, combined(kind, wide_load(x + i), one ? first : wide_load(y + i)));
    if (i == size) return;
    const Wide last = one ? first : on_each_side(load(y + i));
    store(out + i, first_side(combined(kind, on_each_side(load(x + i)), last)));
}

static void scale(const float *x, int size, float factor, float *out) {
    combine(STEP_SCALE, x, &factor, size, out);
}

static void normalise(const float *x, int size, float epsilon, float *out) {
    Floats squares = splat(0);
    for (int i = 0; i < size; i += LANES) squares = multiply_add(load(x + i), load(x + i), squares);
    scale(x, size, 1 / sqrtf(sum_lanes(squares) / size + epsilon), out);
}

INLINE Floats turned(Floats x, Floats partner, const float *cosines, int size) {
    return multiply_add(x, load(cosines), multiply(partner, load(cosines + size)));
}

static void rotate(const float *x, const Angles *angles, int row, float *out) {
    const int size = angles->size, half = size / 2;
    const float *cosines = angles->table + 2 * size * row;
    for (int i = 0, j = half; i < half; i += LANES, j += LANES) {
        const Floats a = load(x + i), b = load(x + j);
        store(out + i, turned(a, angles->split ? b : swap_pairs(a), cosines + i, size));
        store(out + j, turned(b, angles->split ? a : swap_pairs(b), cosines + j, size));
    }
}

void angles_survey(Angles *angles, int rows) {
    const int size = angles->size, *positions = angles->positions->data;
    const float ratio = powf(angles->base, -2.0f / size);
    const float *divisors = angles->divisors ? angles->divisors->data : NULL;
    for (int row = 0; row < rows; row++) {
        float *cosines = angles->table + 2 * size * row, *sines = cosines + size;
        float theta = positions[row];
        for (int pair = 0; pair < size / 2; pair++, theta *= ratio) {
            const float angle = angles->stretch * (divisors ? theta / divisors[pair] : theta);
            const int i = angles->split ? pair : 2 * pair, j = i + (angles->split ? size / 2 : 1);
            cosines[i] = cosines[j] = cosf(angle) * angles->gain;
            sines[j] = sinf(angle) * angles->gain;
            sines[i] = -sines[j];
        }
    }
}

static void run_vector(const Step *step, int row, int start) {
    const int size = step->unit;
    const float *x = (float *)row_at(step->in[0], row) + start;
    float *out = (float *)row_at(step->out, row) + start;
    if (step->kind == STEP_NORMALISE) return normalise(x, size, step->epsilon, out);
    if (step->kind == STEP_SCALE) return scale(x, size, step->factor, out);
    if (step->kind == STEP_ROTATE) return rotate(x, step->angles, row, out);

    const float *y = (float *)row_at(step->in[1], row) + (step->in[1].stride ? start : 0);
    if (step->kind == STEP_ADD) combine(STEP_ADD, x, y, size, out);
    else if (step->kind == STEP_MULTIPLY) combine(STEP_MULTIPLY, x, y, size, out);
    else combine(STEP_GATE, x, y, size, out);
}

static void cache(const Step *step, int row) {
    const float *x = row_at(step->in[0], row);
    Half *cell = (Half *)(step->out.data + *(int64_t *)row_at(step->in[1], row) * step->cell_size);
    for (int i = 0; i < step->width; i += LANES) store_halves(cell + i, load(x + i));
}

void run_row(const Step *step, int row, Activation *activations) {
    const void *x = row_at(step->in[0], row);
    switch (step->kind) {
        case STEP_LOOK_UP: matrix_line(step->matrix, *(int32_t *)x, row_at(step->out, row)); break;
        case STEP_QUANTISE: quantise(x, step->width / BLOCK, row, step->live, activations); break;
        case STEP_CACHE: cache(step, row); break;
        default:
            for (int start = 0; start < step->width; start += step->unit)
                run_vector(step, row, start);
    }
}
