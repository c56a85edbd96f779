// Why the bounds hold, with no allowance for rounding. A logit is summed block by block as
//
//     sum = fma(fma(dot, scale, bias), the weights' scale, sum)
//
// where `dot`, of the unsigned weights and q, is a whole number that a float holds exactly. The
// lower bits add at most `slack` to it: their largest value times the sum of the positive q. A
// bound takes the same steps with the upper bits' dot, and with a bias that is raised by at least
// slack * scale. No weights' scale is negative, and rounding never reverses an order. So after
// every block, the bound's sum is at least the logit's.
#include "output.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#define LARGEST_SCALE 1e20f  // of an activation, below which no sum can overflow

// Bands are finished in rounds, each of which goes this far below the highest bound. So the best
// tokens tend to be found first, and rule most bands out.
static const float DEPTHS[] = {0, 2, 5, 10, INFINITY};

typedef struct {
    const Query *query;
    int found, ranked;
    float best[MAX_RANKED + 1];  // largest first
    float floor;                 // no token below this is wanted
} Search;

static Rows row_alone(const OutputLayer *layer, const Activation *all, int row) {
    return rows_in(all, layer->matrix->blocks, sweep_of(layer->rows, row), (Sweep){row, 1});
}

bool raise_row(const OutputLayer *layer, int row) {
    const Rows exact = row_alone(layer, layer->exact, row);
    for (int block = 0; block < layer->matrix->blocks; block++) {
        const Activation *a = exact.a + block * exact.stride;
        if (!(a->scale < LARGEST_SCALE && isfinite(a->bias))) return false;
        int positive = 0;
        for (int i = 0; i < BLOCK; i++) positive += a->q[i] > 0 ? a->q[i] : 0;
        const float slack = positive * ((1 << LOWER_BITS) - 1);
        const float bias = nextafterf(fmaf(slack, a->scale, a->bias), INFINITY);
        // As a format of their own, the upper bits have a smaller unit. This undoes that exactly.
        Activation *raised = layer->raised + (a - layer->exact);
        *raised = *a;
        raised->scale = a->scale * (1 << LOWER_BITS);
        raised->bias = bias * (1 << LOWER_BITS);
    }
    return true;
}

INLINE float largest_allowed(Wide sums, uint32_t allowed) {
    float lanes[WIDE];
    wide_store(lanes, sums);
    if (allowed != allowed_in(NULL, 0))
        for (int lane = 0; lane < WIDE; lane++)
            lanes[lane] = allowed >> lane & 1 ? lanes[lane] : -INFINITY;
    return largest_lane(larger(load(lanes), load(lanes + WIDE - LANES)));
}

void bound_pair(const OutputLayer *layer, int pair, Sweep sweep, Sweep part,
                const uint8_t *const *masks) {
    const Matrix *m = layer->matrix;
    const Rows rows = rows_in(layer->raised, m->blocks, sweep, part);
    const int end = least((pair + 1) * MAX_BANDS, band_count(m));
    for (int band = pair * MAX_BANDS, bands; band < end; band += bands) {
        Wide sums[MAX_SWEEP][MAX_BANDS];
        bands = least(bands_at_once(rows), end - band);
        sum_lines((Format){UPPER_BITS, CENTRED}, m, band, bands, rows, sums);
        for (int row = part.first; row < part.first + part.rows; row++)
            for (int i = 0; i < bands; i++) {
                const uint32_t allowed = allowed_in(masks ? masks[row] : NULL, band + i);
                const float bound = largest_allowed(sums[row - part.first][i], allowed);
                layer->logits[(size_t)row * m->lines + band + i] = bound * layer->factor;
            }
    }
}

static int compare_tokens(const void *a, const void *b) {
    return *(const int64_t *)a - *(const int64_t *)b;
}

static void keep(Search *search, int64_t token, float logit) {
    const Query *query = search->query;
    query->tokens[search->found] = token;
    query->logits[search->found++] = logit;
    if (query->unranked_count &&
        bsearch(&token, query->unranked, query->unranked_count, sizeof token, compare_tokens))
        return;
    int place = search->ranked;
    for (; place && search->best[place - 1] < logit; place--)
        search->best[place] = search->best[place - 1];
    search->best[place] = logit;
    search->ranked = least(search->ranked + 1, query->count);
    search->floor = fmaxf(search->floor, search->best[0] - query->margin);
    if (search->ranked == query->count)
        search->floor = fmaxf(search->floor, search->best[query->count - 1]);
}

static void finish_band(const OutputLayer *layer, Rows row, int band, uint32_t allowed,
                        Search *search) {
    const Matrix *m = layer->matrix;
    Wide sums[1][MAX_BANDS];
    float logits[WIDE];
    sum_lines(m->format, m, band, 1, row, sums);
    wide_store(logits, wide_multiply(sums[0][0], wide_splat(layer->factor)));
    for (int lane = 0; lane < least(WIDE, m->lines - band * WIDE); lane++)
        if (allowed >> lane & 1 && logits[lane] >= search->floor)
            keep(search, band * WIDE + lane, logits[lane]);
}

int search_row(const OutputLayer *layer, int row, const uint8_t *mask, const Query *query) {
    const float *bounds = layer->logits + (size_t)row * layer->matrix->lines;
    const int bands = band_count(layer->matrix);
    const Rows exact = row_alone(layer, layer->exact, row);
    Search search = {.query = query, .floor = -FLT_MAX};
    float top = -FLT_MAX, done = INFINITY;  // bands with a bound of `done` or more have had a turn
    for (int band = 0; band < bands; band++) top = bounds[band] > top ? bounds[band] : top;
    for (const float *depth = DEPTHS; done > search.floor; depth++) {
        const float level = top - *depth;
        for (int band = 0; band < bands; band++)
            if (bounds[band] >= level && bounds[band] >= search.floor && bounds[band] < done)
                finish_band(layer, exact, band, allowed_in(mask, band), &search);
        done = level;
    }
    return search.found;
}
