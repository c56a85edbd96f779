#include "head.h"

#include <math.h>

#define NEGLIGIBLE 1e-5f  // a share of attention or of the vote that is not worth a memory access

typedef struct {
    int window, rank;
    const int32_t *tokens;  // these two point at the window, and CUE more stand before it
    const float *vectors;
    float clues[WINDOW][CLUES];
} Text;

static void apply(const Matrix *m, const float *x, float *out) {
    Activation quantised[MAX_HIDDEN / BLOCK];
    quantise(x, m->blocks, 0, 1, quantised);
    for (int pair = 0; pair < pair_count(m); pair++)
        multiply_pair(m, pair, quantised, (Sweep){0, 1}, (Sweep){0, 1}, out, 0);
}

static float dot(const float *a, const float *b, int size) {
    Floats even = splat(0), odd = splat(0);
    for (int i = 0; i < size; i += 2 * LANES) {
        even = multiply_add(load(a + i), load(b + i), even);
        odd = multiply_add(load(a + i + LANES), load(b + i + LANES), odd);
    }
    return sum_lanes(add(even, odd));
}

static void apply_normalised(const Matrix *m, const float *x, int size, float *out) {
    const float scale = 1 / sqrtf(dot(x, x, size) / size + 1e-6f);
    float scaled[MAX_WIDTH];
    for (int i = 0; i < size; i++) scaled[i] = x[i] * scale;
    apply(m, scaled, out);
}

static void add_applied(const Matrix *m, const float *in, float *x) {
    float product[MAX_WIDTH];
    apply(m, in, product);
    for (int i = 0; i < m->lines; i++) x[i] += product[i];
}

static void softmax(float *x, int size) {
    Floats tops = splat(x[0]), totals = splat(0);
    int i = 0;
    for (; i + LANES <= size; i += LANES) tops = larger(tops, load(x + i));
    float top = largest_lane(tops), total = 0;
    for (; i < size; i++) top = x[i] > top ? x[i] : top;
    for (i = 0; i + LANES <= size; i += LANES) {
        const Floats weights =
            power_of_two(multiply(subtract(load(x + i), splat(top)), splat(LOG2_E)));
        store(x + i, weights);
        totals = add(totals, weights);
    }
    for (; i < size; i++) total += x[i] = expf(x[i] - top);
    const float scale = 1 / (total + sum_lanes(totals));
    for (i = 0; i < size; i++) x[i] *= scale;
}

static void find_clues(Text *text, int answered) {
    const int32_t *cue = text->tokens + text->window - 1;
    for (int at = 0; at < text->window; at++) {
        const int32_t *behind = text->tokens + at - 1;
        const int distance = text->window - at;
        float *clue = text->clues[at];
        bool all = true;
        for (int back = 0; back < CUE; back++) *clue++ = all = all && behind[-back] == cue[-back];
        for (int back = 1; back < 4; back++) *clue++ = behind[-back] == cue[-back];
        *clue++ = 1;
        *clue++ = logf(distance) / 3;
        *clue++ = 1.0f / distance;
        *clue++ = 32.0f / (32 + distance);
        *clue = distance <= answered;
    }
}

// `query` is `size` floats for a position's token, KEY for the token before, and CLUES.
static void look_up(const float *query, int size, const float *leaning, const Text *text,
                    float *scores) {
    float weights[CLUES];
    for (int i = 0; i < CLUES; i++) weights[i] = query[size + KEY + i] + leaning[i];
    for (int at = 0; at < text->window; at++) {
        const float *vector = text->vectors + at * text->rank;
        float score = (dot(query, vector, size) + dot(query + size, vector - text->rank, KEY)) / 8;
        for (int i = 0; i < CLUES; i++) score += weights[i] * text->clues[at][i];
        scores[at] = score;
    }
}

static void absorb(const Head *h, const float *hidden, float *state) {
    float x[MAX_HIDDEN];
    for (int i = 0; i < h->state->blocks * BLOCK; i++)
        x[i] = i < h->hidden ? (hidden[i] - h->hidden_mean[i]) * h->hidden_scale[i] : 0;
    apply(h->state, x, state);
}

static void perceive(const Head *h, const float *state, int age, const Text *text, float *x) {
    const float *last = text->vectors + (text->window - 1) * h->rank;
    const float *gain = h->age_gain + age * h->width, *bias = h->age_bias + age * h->width;
    float cue[MAX_RANK + 3 * KEY];
    memcpy(cue, last, h->rank * sizeof *cue);
    for (int back = 1; back < 4; back++)
        memcpy(cue + h->rank + (back - 1) * KEY, last - back * h->rank, KEY * sizeof *cue);
    for (int i = 0; i < h->width; i++) x[i] = state[i] * gain[i] + bias[i];
    add_applied(h->cue, cue, x);
}

static void feed_forward(const Matrix *up, const Matrix *down, float *x) {
    const int width = down->lines;
    float both[2 * MAX_WIDTH];
    apply_normalised(up, x, width, both);
    for (int i = 0; i < width; i += LANES) {  // g (1 + tanh g) is silu(2g)
        const Floats gate = load(both + i);
        store(both + i, multiply(silu(add(gate, gate)), load(both + width + i)));
    }
    add_applied(down, both, x);
}

static void glance(const Head *h, const Text *text, float *x) {
    float query[2 * KEY + CLUES], attention[WINDOW], seen[MAX_RANK] = {0};
    apply_normalised(h->glance_query, x, h->width, query);
    look_up(query, KEY, h->glance_clues, text, attention);
    softmax(attention, text->window);
    for (int at = 0; at < text->window; at++)
        if (attention[at] > NEGLIGIBLE)
            for (int i = 0; i < h->rank; i++)
                seen[i] += attention[at] * text->vectors[at * h->rank + i];
    add_applied(h->glance_value, seen, x);
}

static void vote(const Head *h, const Text *text, const float *x, float *votes) {
    float out[MAX_RANK + KEY + CLUES + 1];
    apply_normalised(h->answer, x, h->width, out);
    apply(h->words, out, votes);
    for (int i = 0; i < h->listed; i++) votes[i] = votes[i] / 8 + h->answer_bias[i];
    look_up(out, h->rank, h->answer_clues, text, votes + h->listed);
    votes[h->listed + text->window] = out[h->rank + KEY + CLUES];
    softmax(votes, h->listed + text->window + 1);
}

// A token may be listed, and stand at many positions. Move its votes to the first of those places.
static void gather(const Head *h, const Text *text, float *votes) {
    float *copied = votes + h->listed;
    for (int at = 0; at < text->window; at++) {
        const float share = copied[at];
        if (!(share > NEGLIGIBLE)) continue;
        int place = h->slots[text->tokens[at]];
        if (place < 0)
            for (place = h->listed; text->tokens[place - h->listed] != text->tokens[at];) place++;
        copied[at] = 0;
        votes[place] += share;
    }
}

static void elect(Reading *r, const Text *text) {
    const int listed = r->head->listed;
    for (int i = 0; i < BEST; i++) r->best[i] = -1, r->shares[i] = NEGLIGIBLE;
    for (int place = 0; place < listed + text->window; place++) {
        const float share = r->votes[place];
        if (!(share > r->shares[BEST - 1])) continue;
        int rank = BEST - 1;
        for (; rank && share > r->shares[rank - 1]; rank--) {
            r->best[rank] = r->best[rank - 1];
            r->shares[rank] = r->shares[rank - 1];
        }
        r->best[rank] = place < listed ? r->head->shortlist[place] : text->tokens[place - listed];
        r->shares[rank] = share;
    }
}

void head_guess(Reading *reading, const float *hidden, int age, int first, int window,
                int answered) {
    const Head *h = reading->head;
    Text text = {.window = window,
                 .rank = h->rank,
                 .tokens = reading->tokens + first + CUE,
                 .vectors = reading->vectors + (first + CUE) * h->rank};
    find_clues(&text, answered);
    if (hidden) absorb(h, hidden, reading->state);
    float x[MAX_WIDTH];
    perceive(h, reading->state, age, &text, x);
    feed_forward(h->first_up, h->first_down, x);
    glance(h, &text, x);
    feed_forward(h->second_up, h->second_down, x);
    vote(h, &text, x, reading->votes);
    gather(h, &text, reading->votes);
    elect(reading, &text);
}
