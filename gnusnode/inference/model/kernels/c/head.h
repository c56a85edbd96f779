// One guess of a drafter's causal network. `drafters/heads/architecture.py` defines it and names its
// parts; this copy exists because a guess in numpy costs about as much time as it saves.
#pragma once
#include "matrix.h"

enum { CUE = 6, WINDOW = 320, KEY = 64, CLUES = 14, BEST = 6 };
enum { MAX_HIDDEN = 8192, MAX_RANK = 512, MAX_WIDTH = 768 };

typedef struct {
    int hidden, rank, width, listed;  // rank and width are multiples of 64
    const Matrix *state, *cue, *first_up, *first_down, *glance_query, *glance_value, *second_up,
        *second_down, *answer, *words;
    const float *hidden_mean, *hidden_scale, *age_gain, *age_bias, *glance_clues, *answer_clues,
        *answer_bias;
    const int32_t *shortlist;
    const int16_t *slots;  // each token's place in the shortlist, or -1
} Head;

// A head at work on one request.
typedef struct {
    const Head *head;
    const int32_t *tokens;  // the text, with -1 before its start
    const float *vectors;   // `rank` floats for each of those
    float *votes;           // out: for the shortlist, each position, and "something else"
    int32_t best[BEST];     // out: the likeliest tokens, or -1
    float shares[BEST];     // out: their shares of the vote
    float state[MAX_WIDTH];
} Reading;

// Guess what follows the CUE + `window` tokens from `first` on, of which the last `answered` are
// the answer's. `hidden` is the model's state, `age` tokens old, or NULL if it is the same as before.
EXPORT void head_guess(Reading *reading, const float *hidden, int age, int first, int window,
                       int answered);
