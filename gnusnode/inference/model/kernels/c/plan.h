// The kernels' share of one context's graph.
//
// llama.cpp shows each node to `plan_hook` before it runs the graph. A node that `describe` accepts
// becomes a step, and `schedule` gathers steps into stages, between which threads wait. The first
// node of each unbroken series becomes a custom op that calls `run_stages`; the rest become no-ops.
// Every other node stays llama.cpp's.
#pragma once
#include <stdatomic.h>

#include "adapter.h"
#include "output.h"
#include "step.h"

enum {
    MAX_THREADS = 256,
    MAX_STAGES = 4096,
    MAX_STEPS = 8,  // in a stage
    MAX_LAYERS = 256,
    MAX_WEIGHTS = 4096,  // that adapters can change
    MAX_COLUMNS = 32768,
    MAX_ROTARY = 512,
    MAX_BOUNDED = 64,  // scored rows
    MAX_KINDS = 2,  // of mask, and of angles: a model's layers are global or have a sliding window
};

typedef struct Plan Plan;

typedef struct {
    Plan *plan;
    int first_task, tasks;  // tasks are numbered through the whole pass
    bool last;              // of its series
    int count;
    Step steps[MAX_STEPS];
} Stage;

typedef struct {
    _Alignas(CACHE_LINE) atomic_int value;
} Counter;

// Which rows have which adapter. The others are the bare model's.
typedef struct {
    const Segment *segments;
    int count;
} Adapters;

// The part that Python reads and writes.
typedef struct {
    float *logits;  // if set, the graph's result goes here: llama.cpp's own buffer, to save a copy
    // A pass may be padded, so that llama.cpp can keep its graph. Only the live rows are computed.
    int rows, live_rows, scored, live_scored;
    int first_scored;  // no row before this one is scored
    // If set, one for each scored row: NULL, or a bit for each token, in whole words of 32. Logits
    // whose bit is clear may be left at minus infinity.
    const uint8_t *const *masks;
    // A bit for each scored row: those that may be bounded, and those that were. See output.h.
    uint64_t may_bound;
    _Atomic uint64_t bounded;
    // From its last layer on, the graph has only the scored rows.
    Adapters by_row, by_scored;
    int adapted_scored;  // how many rows `by_scored` describes

    const float *hidden;  // the output layer's input in the latest pass
    size_t packed;        // bytes of packed weights
    int declined;         // matrix products and attentions in this graph that llama.cpp runs
} Shared;

struct Plan {
    Shared shared;
    int max_rows, cells, threads;

    uint8_t *arena;  // packed weights, in the order of their use
    size_t arena_size;
    bool mapped;  // whether llama.cpp's weights are a file's pages, which can be let go
    Activation *activations;
    float *reduced;  // the adapters' A x: [step of the stage][row][REDUCED_STRIDE]
    int weight_count;
    const Tensor *weights[MAX_WEIGHTS];  // those that the kernels multiply

    // The current graph.
    int stage_count, angles_count, visible_count, attention_count;
    int series_start;         // the first stage of the series that is growing, or -1
    const Tensor *quantised;  // what `activations` will hold at this point of the graph
    const Tensor *stores[2];  // the latest two writes to the KV cache
    Stage *stages;
    Angles angles[MAX_KINDS];
    Visible visible[MAX_KINDS];
    Attention attentions[MAX_LAYERS];
    const Tensor *output_node;  // the output layer's product
    Step *output_step;
    OutputLayer output;

    // The current pass.
    bool ran;
    Counter finished, claimed[MAX_THREADS];
};

// NULL if memory is short. `weight_bytes` is the size of the model's tensors.
EXPORT Plan *plan_new(int max_rows, int cells, int threads, size_t weight_bytes, bool mapped);
EXPORT void plan_free(Plan *plan);

// llama.cpp's `cb_eval`.
EXPORT bool plan_hook(Tensor *node, bool ask, void *plan);

// A weight's place in an adapter's `changes`; -1 unless the kernels have multiplied it.
EXPORT int plan_weight_index(const Plan *plan, const char *name);

// `search_row`, for a scored row that the latest pass has bounded.
EXPORT int plan_search(const Plan *plan, int row, const Query *query);

// Gives back the whole pages in a range. A file's are read again if need be; others become zeros.
EXPORT void release_pages(const void *data, size_t size);

// The packed copy of a weight, made on first use; NULL if it cannot be had.
const Matrix *packed_weight(Plan *plan, Tensor *weight);

// Whether the kernels can run the node, and if so, how.
bool describe(Plan *plan, const Tensor *node, Step *step);

// What the node multiplies its input by; 0 if it does anything else.
float scale_factor(const Tensor *node);

// Returns the plan's copy of the step.
Step *schedule(Plan *plan, const Step *step);

// Call it when the graph picks the scored rows out of this tensor.
void spare_unscored(Plan *plan, const Tensor *picked_from);

INLINE const Adapters *adapters_of(const Plan *plan, const Step *matmul) {
    const Shared *pass = &plan->shared;
    return matmul->live == pass->adapted_scored ? &pass->by_scored : &pass->by_row;
}

// One for each pair of A and each sweep.
INLINE int reduce_tasks(const Step *matmul, const Segment *segment) {
    const LowRank *change = change_of(segment, matmul->weight);
    return change ? pair_count(change->a) * sweep_count(matmul->live) : 0;
}

// How many of a tensor's rows this pass needs.
int live_rows(const Plan *plan, int rows);

// Size and number this pass's tasks, from the given stage on.
void count_tasks(Plan *plan, Stage *stage);

void run_stages(Tensor *node, int thread, int threads, void *first_stage);
