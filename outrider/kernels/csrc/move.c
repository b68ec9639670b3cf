#include "move.h"

#include <stdlib.h>
#include <string.h>

static void copy_strided(uint16_t *to, int to_stride, const uint16_t *from, int from_stride, int count) {
    for (int i = 0; i < count; i++) to[i * to_stride] = from[i * from_stride];
}

static uint16_t *key_at(const attention_args *a, int kv_head, int64_t slot) {
    return key_page(a, kv_head, slot / PAGE) + slot % PAGE;
}

static uint16_t *value_at(const attention_args *a, int kv_head, int64_t slot) {
    return value_page(a, kv_head, slot / PAGE) + slot % PAGE * value_width(a);
}

bool move_slots(const operation *layers, int count, const int64_t *sources, const int64_t *destinations, int slots) {
    for (int layer = 0; layer < count; layer++) {
        const attention_args *a = &layers[layer].attention;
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
