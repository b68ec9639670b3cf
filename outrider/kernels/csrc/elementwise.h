/* Norms and gates that are not fused into a matrix product. */
#pragma once

#define GRAIN_FLOATS 16384 /* fewer elements than this are not worth handing to another thread */

static void add_norm_rows(const void *context, int begin, int end) {
    const add_norm_args *a = context;
    for (size_t row = begin; row < (size_t)end; row++) {
        float *out = a->out + row * a->width;
        rms_norm(out, a->x + row * a->width, a->norm, a->width, a->eps);
        if (a->residual)
            for (int i = 0; i < a->width; i++) out[i] += a->residual[row * a->width + i];
        for (int i = 0; i < a->width; i++) out[i] *= a->scale;
    }
}

static bool add_norm(const add_norm_args *a) {
    parallel_for(add_norm_rows, a, a->rows, ceil_div(GRAIN_FLOATS, a->width));
    return true;
}

static void gate_rows(const void *context, int begin, int end) {
    const gate_args *a = context;
    for (size_t row = begin; row < (size_t)end; row++)
        for (int i = 0; i < a->width; i += LANES) {
            size_t at = row * a->width + i;
            int left = a->width - i;
            vfloat x = load_up_to(a->x + at, left);
            vfloat gate = a->gate_width == 1 ? splat(a->gate[row]) : load_up_to(a->gate + at, left);
            vfloat y = a->has_gating ? apply_gating(&a->gating, gate, x) : x * sigmoid(gate);
            if (a->residual) y += load_up_to(a->residual + at, left);
            store_up_to(a->out + at, y, left);
        }
}

static bool gate(const gate_args *a) {
    parallel_for(gate_rows, a, a->rows, ceil_div(GRAIN_FLOATS, a->width));
    return true;
}
