// Gathers steps into as few stages as is safe. llama.cpp reuses a tensor's memory once the graph
// is past it, so safety is judged by addresses and not by the graph's edges.
#include "plan.h"

static bool by_row(const Step *step) { return step->kind <= STEP_QUANTISE; }

// Where both steps go by row, a thread that keeps to its own row may share a span between them.
static bool clash(Span a, Span b, bool same_rows) {
    if (!a.size || !b.size || a.data + a.size <= b.data || b.data + b.size <= a.data) return false;
    return !(same_rows && a.data == b.data && a.stride == b.stride && a.stride);
}

static bool disturbs(const Step *writer, const Step *other, bool same_rows) {
    if (clash(writer->out, other->out, same_rows)) return true;
    if (other->kind == STEP_MATMUL) return false;  // it reads the quantised copy of its input
    return clash(writer->out, other->in[0], same_rows) ||
           clash(writer->out, other->in[1], same_rows);
}

static bool independent(const Stage *stage, const Step *step) {
    if (by_row(step) && step->rows == 1) return true;  // one task, which keeps the graph's order
    for (const Step *other = stage->steps; other < stage->steps + stage->count; other++) {
        const bool same_rows = by_row(step) && by_row(other);
        if (disturbs(step, other, same_rows) || disturbs(other, step, same_rows)) return false;
        if (step->kind == STEP_MATMUL && other->kind == STEP_QUANTISE) return false;
    }
    return true;
}

static bool can_join(const Stage *stage, const Step *step) {
    const Step *first = stage->steps;
    const bool alike =
        by_row(step) ? by_row(first) : step->kind == STEP_MATMUL && first->kind == STEP_MATMUL;
    return alike && stage->count < MAX_STEPS && first->rows == step->rows &&
           independent(stage, step);
}

static Stage *open_stage(Plan *plan) {
    Stage *stage = plan->stages + plan->stage_count;
    if (plan->stage_count++ > plan->series_start) stage[-1].last = false;
    stage->plan = plan;
    stage->count = 0;
    stage->last = true;
    return stage;
}

static Stage *stage_for(Plan *plan, const Step *step) {
    Stage *end = plan->stages + plan->stage_count;
    const int open = plan->stage_count - plan->series_start;
    if (open >= 1 && can_join(end - 1, step)) return end - 1;
    // The graph rotates the queries before it makes the keys and values. All three belong together.
    if (open >= 2 && step->kind == STEP_MATMUL && by_row(end[-1].steps) &&
        independent(end - 1, step) && can_join(end - 2, step))
        return end - 2;
    // It is there in every graph, and empty without adapters, so that one graph serves them all.
    if (step->kind == STEP_MATMUL) open_stage(plan)->steps[0] = (Step){.kind = STEP_REDUCE};
    return open_stage(plan);
}

int live_rows(const Plan *plan, int rows) {
    const Shared *pass = &plan->shared;
    return rows == pass->rows ? pass->live_rows : rows == pass->scored ? pass->live_scored : rows;
}

static void size_step(const Plan *plan, Step *step) {
    step->tasks = step->live = live_rows(plan, step->rows);
    step->first = step->need == NEED_SCORED ? least(plan->shared.first_scored, step->live) : 0;
    if (step->kind == STEP_SURVEY) step->tasks = 1;
    if (step->kind == STEP_MATMUL)
        step->tasks = sweep_count(step->live) * pair_count(step->matrix);
    if (step->kind == STEP_ATTEND) {
        step->attention->first_row = step->first;
        step->attention->rows = step->live - step->first;
        step->tasks = attention_tasks(step->attention);
    }
}

static int count_reductions(const Plan *plan, Stage *products) {
    int tasks = 0;
    for (Step *step = products->steps; step < products->steps + products->count; step++) {
        size_step(plan, step);
        const Adapters *adapters = adapters_of(plan, step);
        for (int i = 0; i < adapters->count; i++)
            tasks += reduce_tasks(step, &adapters->segments[i]);
    }
    return tasks;
}

void count_tasks(Plan *plan, Stage *stage) {
    for (; stage < plan->stages + plan->stage_count; stage++) {
        stage->first_task = stage == plan->stages ? 0 : stage[-1].first_task + stage[-1].tasks;
        stage->tasks = stage->steps->kind == STEP_REDUCE ? count_reductions(plan, stage + 1) : 0;
        for (Step *step = stage->steps; step < stage->steps + stage->count; step++) {
            size_step(plan, step);
            stage->tasks = step->tasks + (by_row(step) ? 0 : stage->tasks);
        }
    }
}

Step *schedule(Plan *plan, const Step *step) {
    Stage *stage = stage_for(plan, step);
    stage->steps[stage->count++] = *step;
    count_tasks(plan, step->kind == STEP_MATMUL ? stage - 1 : stage);
    return stage->steps + stage->count - 1;
}

static Step *latest_queries(Plan *plan, Stage *stage) {
    while (stage > plan->stages && (--stage)->steps->kind != STEP_ATTEND)
        for (Step *step = stage->steps; step < stage->steps + stage->count; step++)
            if (step->kind == STEP_MATMUL && step->weight >= 0 &&
                strstr(plan->weights[step->weight]->name, ".attn_q."))
                return step;
    return NULL;
}

// llama.cpp drops the unscored rows only after the last attention and its projection. All that
// later passes need of them is their keys and values.
void spare_unscored(Plan *plan, const Tensor *picked_from) {
    if (plan->series_start < 0 || plan->stage_count - plan->series_start < 4) return;
    Stage *last = plan->stages + plan->stage_count - 1;  // and last[-1] is the adapters' stage
    Step *attend = last[-3].steps, *quantise = last[-2].steps, *project = last->steps;
    if (attend->kind != STEP_ATTEND || quantise->kind != STEP_QUANTISE) return;
    if (last[-2].count != 1 || last->count != 1 || project->out.data != picked_from->data) return;
    if (project->in[0].data != attend->attention->out.data) return;
    Step *queries = latest_queries(plan, last - 3);
    attend->need = quantise->need = project->need = NEED_SCORED;
    if (queries) queries->need = NEED_SCORED;
    count_tasks(plan, plan->stages);
}
