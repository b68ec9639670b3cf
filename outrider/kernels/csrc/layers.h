#pragma once

#include "ops.h"

/* As models/layers.py has it. Only the fields that no call changes are set. */
typedef struct {
    linear_args qkv;
    attention_args attention;
    linear_args output, gate_up, down;
} layer;

/* Each returns false if it ran out of memory. `x` is [rows, hidden], and is overwritten with the result. */
bool run_layers(const instruction_set *set, const layer *layers, int count, const row_layout *layout, float *x);
bool move_slots(const attention_args *layers, int count, const int64_t *sources, const int64_t *destinations,
                int slots);
