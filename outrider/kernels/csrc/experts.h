/* A mixture of experts.
 *
 * Each row makes `top_k` choices. The choices are sorted by expert, so that each expert multiplies all of its rows
 * while its weights stream past once, and all the experts run in one parallel job. A product does not depend on the
 * rows beside it, and a row's results are added up from its best expert to its worst, so the row's bits do not depend
 * on them either. */
#pragma once

#include "linear.h"

#define GRAIN_ROWS 4     /* fewer rows than this are not worth handing to another thread */
#define GRAIN_CHOICES 16 /* nor are fewer choices */

typedef struct {
    int expert;
    float share; /* of the row's result */
    int matrix;  /* the expert's index among those that this call uses */
    int place;   /* the row's index among that expert's rows */
} expert_choice;

typedef struct {
    const experts_args *args;
    expert_choice *choices;           /* [rows, top_k], the best first */
    linear_job all_gate_up, all_down; /* these own the staged rows of all choices, sorted by expert */
    linear_job *gate_up, *down;       /* for each expert that is used, its share of those */
} experts_job;

INLINE expert_choice *choices_of(const experts_job *job, int row) {
    return job->choices + (size_t)row * job->args->top_k;
}

/* NaN ranks above every number, as in torch, so a row that has one is NaN too. */
INLINE bool outranks(float score, float other) { return score > other || (isnan(score) && !isnan(other)); }

/* An insertion sort that keeps only the first `top_k`. */
static void choose_experts(const experts_args *a, const float *scores, expert_choice *choices) {
    for (int expert = 0; expert < a->experts; expert++) {
        int rank = min_int(expert, a->top_k);
        for (; rank > 0 && outranks(scores[expert], scores[choices[rank - 1].expert]); rank--)
            if (rank < a->top_k) choices[rank].expert = choices[rank - 1].expert;
        if (rank < a->top_k) choices[rank].expert = expert;
    }
}

static void route_rows(const void *context, int begin, int end) {
    const experts_job *job = context;
    const experts_args *a = job->args;
    for (int row = begin; row < end; row++) {
        const float *scores = a->scores + (size_t)row * a->experts;
        expert_choice *choices = choices_of(job, row);
        choose_experts(a, scores, choices);

        float most = scores[choices[0].expert], total = 0;
        if (a->renormalize)
            for (int rank = 0; rank < a->top_k; rank++) total += expf(scores[choices[rank].expert] - most);
        else
            for (int expert = 0; expert < a->experts; expert++) total += expf(scores[expert] - most);
        for (expert_choice *choice = choices; choice < choices + a->top_k; choice++)
            choice->share = expf(scores[choice->expert] - most) / total * a->scales[choice->expert];
    }
}

/* One expert's job, on `rows` of the rows of `all`. */
static linear_job share_of(const linear_job *all, const operation *expert, int first, int rows) {
    linear_job job = {.args = expert->linear, .groups = all->groups, .tiles = tile_count(rows)};
    job.args.rows = rows;
    job.args.out = all->args.out + (size_t)first * all->args.outputs;
    job.staged = all->staged + first * staged_row_bytes(all);
    job.scales = all->scales + first;
    job.along = all->along + first;
    return job;
}

/* Give each choice its matrix and place, and each expert that was chosen its jobs. Returns how many those are. */
static int group_by_expert(experts_job *job) {
    const experts_args *a = job->args;
    expert_choice *end = choices_of(job, a->rows);
    int rows_of[a->experts], matrix_of[a->experts], used = 0;
    memset(rows_of, 0, sizeof rows_of);
    for (expert_choice *choice = job->choices; choice < end; choice++) choice->place = rows_of[choice->expert]++;
    for (int expert = 0, first = 0; expert < a->experts; first += rows_of[expert++]) {
        if (rows_of[expert] == 0) continue;
        job->gate_up[used] = share_of(&job->all_gate_up, a->gate_up + expert, first, rows_of[expert]);
        job->down[used] = share_of(&job->all_down, a->down + expert, first, rows_of[expert]);
        matrix_of[expert] = used++;
    }
    for (expert_choice *choice = job->choices; choice < end; choice++) choice->matrix = matrix_of[choice->expert];
    return used;
}

static void copy_staged_row(const linear_job *to, int to_row, const linear_job *from, int from_row) {
    staged_row destination = locate_row(to, to_row), source = locate_row(from, from_row);
    size_t bytes = staged_group_bytes(to->args.format);
    for (int g = 0; g < to->groups; g++)
        memcpy(destination.start + g * destination.stride, source.start + g * source.stride, bytes);
    if (to->args.format == INT8) {
        to->scales[to_row] = from->scales[from_row];
        to->along[to_row] = from->along[from_row];
    }
}

/* The experts share their norm and direction, so a row is staged for its best expert and copied to the others. */
static void stage_inputs(const void *context, int begin, int end) {
    const experts_job *job = context;
    for (int row = begin; row < end; row++) {
        const expert_choice *best = choices_of(job, row);
        const float *x = job->args->x + (size_t)row * job->all_gate_up.args.inputs;
        stage_row(job->gate_up + best->matrix, best->place, x, scratch_row(&job->all_gate_up, begin));
        for (const expert_choice *other = best + 1; other < best + job->args->top_k; other++)
            copy_staged_row(job->gate_up + other->matrix, other->place, job->gate_up + best->matrix, best->place);
    }
}

/* A choice's row in the output of `matrices`, which is the job's `gate_up` or its `down`. */
INLINE const float *result_of(const linear_job *matrices, const expert_choice *choice) {
    const linear_args *a = &matrices[choice->matrix].args;
    return a->out + (size_t)choice->place * a->outputs;
}

static void stage_activations(const void *context, int begin, int end) {
    const experts_job *job = context;
    float *scratch = scratch_row(&job->all_down, begin);
    for (const expert_choice *choice = job->choices + begin; choice < job->choices + end; choice++)
        stage_row(job->down + choice->matrix, choice->place, result_of(job->gate_up, choice), scratch);
}

static void mix_results(const void *context, int begin, int end) {
    const experts_job *job = context;
    const experts_args *a = job->args;
    const int width = job->all_down.args.outputs;
    for (int row = begin; row < end; row++) {
        float *restrict out = a->out + (size_t)row * width;
        memset(out, 0, width * sizeof(float));
        for (const expert_choice *choice = choices_of(job, row); choice < choices_of(job, row + 1); choice++) {
            const float *result = result_of(job->down, choice), share = choice->share;
            for (int i = 0; i < width; i++) out[i] += result[i] * share;
        }
        if (a->residual)
            for (int i = 0; i < width; i++) out[i] += a->residual[(size_t)row * width + i];
    }
}

static bool experts(const experts_args *a) {
    int choices = a->rows * a->top_k, most_used = min_int(choices, a->experts);
    linear_args gate_up = a->gate_up->linear, down = a->down->linear;
    gate_up.rows = down.rows = choices;
    /* The activations have been staged by the time the results are written, so the two share their memory. */
    gate_up.out = down.out = allocate((size_t)choices * max_int(gate_up.outputs, down.outputs) * sizeof(float));
    experts_job job = {
        .args = a,
        .choices = allocate(choices * sizeof(expert_choice)),
        .all_gate_up = allocate_linear_job(&gate_up, a->rows),
        .all_down = allocate_linear_job(&down, choices),
        .gate_up = allocate(most_used * sizeof(linear_job)),
        .down = allocate(most_used * sizeof(linear_job)),
    };
    bool allocated =
        down.out && job.choices && job.all_gate_up.staged && job.all_down.staged && job.gate_up && job.down;
    if (allocated) {
        parallel_for(route_rows, &job, a->rows, GRAIN_ROWS);
        int used = group_by_expert(&job);
        parallel_for(stage_inputs, &job, a->rows, GRAIN_ROWS);
        multiply_staged(job.gate_up, used);
        parallel_for(stage_activations, &job, choices, GRAIN_CHOICES);
        multiply_staged(job.down, used);
        parallel_for(mix_results, &job, a->rows, GRAIN_ROWS);
        *a->counter = (int32_t)((uint32_t)*a->counter + used); /* it may wrap around */
    }
    free(job.down);
    free(job.gate_up);
    free(job.all_down.staged);
    free(job.all_gate_up.staged);
    free(job.choices);
    free(down.out);
    return allocated;
}
