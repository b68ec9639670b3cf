/* Rearranging, and perhaps quantising, a row-major matrix into the panels that ops.h describes. */
#pragma once

/* Where a column sits in a row of bfloat16 words. */
INLINE int word_half(int column) { return column % (PANEL / 2) * 2 + column / (PANEL / 2); }

/* Returns the product of the rounding errors with `direction`. */
static float quantize_group(char *group, int column, const char *source, int source_format, const float *direction) {
    float w[GROUP];
    if (source_format == FLOAT32) memcpy(w, source, sizeof w);
    if (source_format == FLOAT16)
        for (int i = 0; i < GROUP; i += LANES) store(w + i, load_half(source + 2 * i));
    if (source_format == BFLOAT16)
        for (int i = 0; i < GROUP; i++) w[i] = bits_float((uint32_t)((const uint16_t *)source)[i] << 16);

    /* Rounded up to bfloat16, so that no weight exceeds 127 steps. */
    uint32_t scale = (float_bits(fmaxf(max_magnitude(w, GROUP) / 127, 0x1p-100f)) + 0xffff) & 0xffff0000;
    ((uint16_t *)group)[word_half(column)] = scale >> 16;

    int32_t steps[GROUP];
    vfloat error = {0};
    for (int i = 0; i < GROUP; i += LANES) {
        vint rounded = round_to_int(load(w + i) / bits_float(scale));
        store(steps + i, (vfloat)rounded);
        error += (load(w + i) - to_float(rounded) * bits_float(scale)) * load(direction + i);
    }
    int8_t(*pairs)[PANEL][2] = (void *)(group + PANEL * 2);
    for (int i = 0; i < GROUP / 2; i++) {
        pairs[i][column][0] = (int8_t)steps[2 * i];
        pairs[i][column][1] = (int8_t)steps[2 * i + 1];
    }
    return sum_lanes(error);
}

static void pack_panels(const void *context, int begin, int end) {
    const pack_args *a = context;
    size_t source_bytes = GROUP * (a->source_format == FLOAT32 ? 4 : 2);
    int share = a->gated ? PANEL / 2 : PANEL;
    for (size_t panel = begin; panel < (size_t)end; panel++)
        for (int g = 0; g < a->groups; g++)
            for (int column = 0; column < PANEL; column++) {
                size_t row = (column / share * a->panels + panel) * share + column % share;
                const char *source = a->source + (row * a->groups + g) * source_bytes;
                char *group = a->packed + (panel * a->groups + g) * group_bytes(a->format);
                int place = a->format == BFLOAT16 ? word_half(column) : column;
                if (a->format == INT8)
                    a->correction[panel * PANEL + column] +=
                        quantize_group(group, column, source, a->source_format, a->direction + g * GROUP);
                else if (a->format == FLOAT32)
                    for (int i = 0; i < GROUP; i++) ((float *)group)[i * PANEL + place] = ((const float *)source)[i];
                else
                    for (int i = 0; i < GROUP; i++)
                        ((uint16_t *)group)[i * PANEL + place] = ((const uint16_t *)source)[i];
            }
}

static bool pack(const pack_args *a) {
    parallel_for(pack_panels, a, a->panels, 1);
    return true;
}
