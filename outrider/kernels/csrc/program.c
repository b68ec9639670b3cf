#include "program.h"

#include <string.h>

static bool copy_columns(const columns_args *a, int rows, const float *x, float *out) {
    for (size_t row = 0; row < (size_t)rows; row++)
        memcpy(out + row * a->width, x + row * a->inputs + a->start, a->width * sizeof(float));
    return true;
}

bool run_operation(const instruction_set *set, const operation *op, int rows, operands with) {
    if (rows == 0) return true;
    switch (op->kind) {
        case LINEAR: {
            linear_args a = op->linear;
            a.rows = rows, a.x = with.x, a.residual = with.residual, a.out = with.out;
            return set->linear(&a);
        }
        case ATTENTION: {
            attention_args a = op->attention;
            a.layout = with.layout->rows, a.qkv = with.x, a.out = with.out;
            return set->attention(&a);
        }
        case EXPERTS: {
            experts_args a = op->experts;
            a.rows = rows, a.x = with.x, a.scores = with.second, a.residual = with.residual, a.out = with.out;
            return set->experts(&a);
        }
        case DELTA_NET: {
            delta_net_args a = op->delta_net;
            a.layout = with.layout->states, a.x = with.x, a.out = with.out;
            return set->delta_net(&a);
        }
        case ADD_NORM: {
            add_norm_args a = op->add_norm;
            a.rows = rows, a.x = with.x, a.residual = with.residual, a.out = with.out;
            return set->add_norm(&a);
        }
        case GATE: {
            gate_args a = op->gate;
            a.rows = rows, a.x = with.x, a.gate = with.second, a.residual = with.residual, a.out = with.out;
            return set->gate(&a);
        }
        case COLUMNS: return copy_columns(&op->columns, rows, with.x, with.out);
    }
    __builtin_unreachable();
}

static float *buffer_at(const program *p, int index) {
    return index < 0 ? NULL : p->buffers + index * p->buffer_floats;
}

bool run_program(const instruction_set *set, const program *p, int rows) {
    for (int i = 0; i < p->count; i++) {
        instruction indices = p->instructions[i];
        operands with = {
            .x = buffer_at(p, indices.x),
            .second = buffer_at(p, indices.second),
            .residual = buffer_at(p, indices.residual),
            .layout = indices.layout < 0 ? NULL : p->layouts + indices.layout,
            .out = buffer_at(p, indices.out),
        };
        if (!run_operation(set, p->operations + i, rows, with)) return false;
    }
    return true;
}
