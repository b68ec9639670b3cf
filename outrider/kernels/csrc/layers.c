/* Operations on all of a model's layers at once, which spare a call from Python for each. */
#include "layers.h"

#include <stdlib.h>
#include <string.h>

static bool multiply(const instruction_set *set, linear_args a, int rows, const float *x, const float *residual,
                     float *out) {
    a.rows = rows, a.x = x, a.residual = residual, a.out = out;
    return set->linear(&a);
}

bool run_layers(const instruction_set *set, const layer *layers, int count, const row_layout *layout, float *x) {
    int rows = layout->rows, widest = 0;
    for (int i = 0; i < count; i++) widest = max_int(widest, max_int(layers[i].qkv.outputs, layers[i].gate_up.outputs));
    float *wide = malloc(2 * (size_t)rows * widest * sizeof(float)), *attended = wide + (size_t)rows * widest;
    bool done = wide;
    for (const layer *l = layers; done && l < layers + count; l++) {
        attention_args attention = l->attention;
        attention.layout = *layout, attention.qkv = wide, attention.out = attended;
        done = multiply(set, l->qkv, rows, x, NULL, wide) && set->attention(&attention) &&
               multiply(set, l->output, rows, attended, x, x) && multiply(set, l->gate_up, rows, x, NULL, wide) &&
               multiply(set, l->down, rows, wide, x, x);
    }
    free(wide);
    return done;
}

static void copy_strided(uint16_t *to, int to_stride, const uint16_t *from, int from_stride, int count) {
    for (int i = 0; i < count; i++) to[i * to_stride] = from[i * from_stride];
}

static uint16_t *key_at(const attention_args *a, int kv_head, int64_t slot) {
    return key_page(a, kv_head, slot / PAGE) + slot % PAGE;
}

static uint16_t *value_at(const attention_args *a, int kv_head, int64_t slot) {
    return value_page(a, kv_head, slot / PAGE) + slot % PAGE * value_width(a);
}

bool move_slots(const attention_args *layers, int count, const int64_t *sources, const int64_t *destinations,
                int slots) {
    for (const attention_args *a = layers; a < layers + count; a++) {
        int dim = a->head_dim, width = value_width(a), entry = dim + width;
        uint16_t *held = malloc(((size_t)slots * entry + 1) * sizeof *held);
        if (!held) return false;
        for (int head = 0; head < a->kv_heads; head++) {
            for (size_t i = 0; i < (size_t)slots; i++) {
                copy_strided(held + i * entry, 1, key_at(a, head, sources[i]), PAGE, dim);
                memcpy(held + i * entry + dim, value_at(a, head, sources[i]), width * sizeof *held);
            }
            for (size_t i = 0; i < (size_t)slots; i++) {
                copy_strided(key_at(a, head, destinations[i]), PAGE, held + i * entry, 1, dim);
                memcpy(value_at(a, head, destinations[i]), held + i * entry + dim, width * sizeof *held);
            }
        }
        free(held);
    }
    return true;
}
