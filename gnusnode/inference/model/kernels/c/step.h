// A step is one node of llama.cpp's graph, in the kernels' own terms.
#pragma once
#include "attention.h"
#include "matrix.h"

typedef enum {
    // These work on one row at a time, so a thread can take a row through several of them.
    STEP_LOOK_UP,
    STEP_ADD,
    STEP_MULTIPLY,
    STEP_SCALE,
    STEP_NORMALISE,
    STEP_GATE,
    STEP_ROTATE,
    STEP_CACHE,
    STEP_QUANTISE,
    // These need all rows.
    STEP_REDUCE,  // the adapters' A x, for every product of the next stage
    STEP_MATMUL,
    STEP_ATTEND,
    STEP_SURVEY,
} Kind;

// How much of a step's result is ever read.
typedef enum {
    NEED_ALL,
    NEED_SCORED,   // the last layer's queries, attention and its projection: only scored rows
    NEED_ALLOWED,  // the output layer, and its input: only the tokens that a row's mask allows
} Need;

// `size` bytes in which row r starts at data + r * stride. With stride 0, all rows share them.
typedef struct {
    char *data;
    size_t stride, size;
} Span;

// The rotary angles of a pass, which its layers share.
typedef struct {
    const Tensor *positions, *divisors;
    int size;
    bool split;  // whether element i turns with i + size / 2, and not with its neighbour
    float base, stretch, gain;
    float *table;  // for each row, `size` cosines and `size` signed sines
} Angles;

typedef struct {
    Kind kind;
    int rows, width;
    int live, tasks;  // in this pass: the rows that are not padding, and the tasks that they make
    int first;        // and the first row that is needed
    Need need;
    int unit;         // a row is a series of vectors of this many floats: one, or one for each head
    int weight;       // of a product: the index by which adapters know its matrix, or -1
    Span out, in[2];
    union {
        const Matrix *matrix;
        const Angles *angles;
        Attention *attention;
        float epsilon, factor;
        size_t cell_size;
    };
} Step;

void angles_survey(Angles *angles, int rows);

// Any step up to STEP_QUANTISE, for one row.
void run_row(const Step *step, int row, Activation *activations);
