/* Running one operation, or all of a model's instructions without returning to Python between them. */
#pragma once

#include "ops.h"

typedef union {
    row_layout rows;
    state_layout states;
} batch_layout;

/* What an operation is called with. Those that it does not take are NULL. */
typedef struct {
    float *x;
    const float *second; /* the router's scores, or the gate */
    const float *residual;
    const batch_layout *layout;
    float *out; /* it overlaps none of the others */
} operands;

/* The same by index, into a program's buffers and layouts. Those that the operation does not take are negative. */
typedef struct {
    int32_t x, second, residual, layout, out;
} instruction;

typedef struct {
    int count;
    const operation *operations;     /* [count] */
    const instruction *instructions; /* [count] */
    const batch_layout *layouts;
    float *buffers; /* each starts `buffer_floats` after the one before it */
    size_t buffer_floats;
} program;

/* Each returns false if it ran out of memory. */
bool run_operation(const instruction_set *set, const operation *op, int rows, operands with);
bool run_program(const instruction_set *set, const program *p, int rows);
