/* Matrix products in which a few rows cost little more than one.
 *
 * Weights stream from memory once, a panel at a time, and every tile of rows passes over the panel
 * while it is in cache. Each output is one lane's running sum over the inputs in order. With int8
 * weights the rows are quantised to int16, and a group is summed exactly in 32-bit integers. */
#pragma once

#define PREFETCH_DISTANCE 4096
#define STREAMS 4 /* a core reads memory about a third faster from this many places at once than from one */
/* A thread waits for memory at the start of each range, so ranges are shorter than this only to occupy every thread. */
#define RUN_BYTES 524288
#define GRAIN_BYTES 16384 /* less than this is not worth handing to another thread */

/* One matrix and its rows. To *stage* a row is to norm it, perhaps quantise it, and store it as its tile reads it. */
typedef struct {
    linear_args args;
    int groups, tiles;
    char *staged;   /* [tile][group][row of the tile][GROUP], float or int16 */
    float *scales;  /* [rows]: the value of one int16 step */
    float *along;   /* [rows]: each row's component along the direction */
    float *scratch; /* rows of groups * GROUP, for the threads that stage */
} linear_job;

INLINE size_t staged_group_bytes(int format) { return GROUP * (format == INT8 ? 2 : 4); }
INLINE size_t staged_row_bytes(const linear_job *job) { return job->groups * staged_group_bytes(job->args.format); }
INLINE float *scratch_row(const linear_job *job, int row) { return job->scratch + (size_t)row * job->groups * GROUP; }

/* All of the job's memory is one block at `staged`, which is NULL if the allocation failed. */
static linear_job allocate_linear_job(const linear_args *a, int scratch_rows) {
    linear_job job = {.args = *a, .groups = ceil_div(a->inputs, GROUP), .tiles = tile_count(a->rows)};
    size_t staged_bytes = a->rows * staged_row_bytes(&job), scratch_floats = (size_t)scratch_rows * job.groups * GROUP;
    job.staged = allocate(staged_bytes + (scratch_floats + 2 * a->rows) * sizeof(float));
    if (!job.staged) return job;
    job.scratch = (float *)(job.staged + staged_bytes);
    job.scales = job.scratch + scratch_floats;
    job.along = job.scales + a->rows;
    return job;
}

/* Where a row's first group is staged, and how many bytes lie between the starts of its groups. */
typedef struct {
    char *start;
    size_t stride;
} staged_row;

INLINE staged_row locate_row(const linear_job *job, int row) {
    int rows = job->args.rows, tile = tile_of(row, rows), first = tile_start(tile, rows);
    size_t bytes = staged_group_bytes(job->args.format);
    return (staged_row){
        .start = job->staged + first * staged_row_bytes(job) + (row - first) * bytes,
        .stride = (tile_start(tile + 1, rows) - first) * bytes,
    };
}

/* Returns the value of one step. */
static float stage_int16(staged_row to, const float *x, int groups) {
    float step = fmaxf(max_magnitude(x, groups * GROUP), 0x1p-100f) / 32767, inverse = 1 / step;
    for (int g = 0; g < groups; g++, x += GROUP) {
        int32_t steps[GROUP];
        for (int i = 0; i < GROUP; i += LANES) store(steps + i, (vfloat)round_to_int(load(x + i) * inverse));
        for (int i = 0; i < GROUP; i++) ((int16_t *)(to.start + g * to.stride))[i] = (int16_t)steps[i];
    }
    return step;
}

/* Stage `x` as one of the job's rows. */
static void stage_row(const linear_job *job, int row, const float *x, float *scratch) {
    const linear_args *a = &job->args;
    int padded = job->groups * GROUP;
    if (a->norm)
        rms_norm(scratch, x, a->norm, a->inputs, a->eps);
    else
        memcpy(scratch, x, a->inputs * sizeof(float));
    memset(scratch + a->inputs, 0, (padded - a->inputs) * sizeof(float));

    staged_row to = locate_row(job, row);
    if (a->format == INT8) {
        job->scales[row] = stage_int16(to, scratch, job->groups);
        /* This also passes a NaN on to the output, which the integers would hide. */
        job->along[row] = dot(scratch, a->direction, padded);
    } else {
        for (int g = 0; g < job->groups; g++)
            memcpy(to.start + g * to.stride, scratch + g * GROUP, GROUP * sizeof(float));
    }
}

static void stage_tiles(const void *context, int begin, int end) {
    const linear_job *job = context;
    const linear_args *a = &job->args;
    for (int row = tile_start(begin, a->rows); row < tile_start(end, a->rows); row++)
        stage_row(job, row, a->x + (size_t)row * a->inputs, scratch_row(job, begin));
}

INLINE void load_columns(vfloat w[SPAN], const char *p, int format) {
    UNROLL for (int v = 0; v < SPAN; v++) {
        if (format == FLOAT32) w[v] = load(p + v * LANES * 4);
        if (format == FLOAT16) w[v] = load_half(p + v * LANES * 2);
        if (format == BFLOAT16) {
#if SPAN == 1
            w[v] = (vfloat)(load_twice(p) << (vuint){16, 16, 16, 16, 16, 16, 16, 16} & 0xffff0000);
#else
            vuint words = (vuint)load(p + v % (SPAN / 2) * LANES * 4);
            w[v] = (vfloat)(v < SPAN / 2 ? words << 16 : words & 0xffff0000);
#endif
        }
    }
}

/* One tile's pass over PANELS_AT_ONCE panels, which lie `apart` bytes from each other. For each cache line that it
 * reads of a panel, it prefetches at `ahead`, and moves that on by `pace` bytes. */
typedef struct {
    const char *weights, *staged, *ahead;
    size_t apart;
    int groups, pace;
} tile_pass;

INLINE void prefetch(const tile_pass *p) {
    UNROLL for (int k = 0; k < PANELS_AT_ONCE; k++) __builtin_prefetch(p->ahead + k * p->apart);
}

INLINE void multiply_floats(int rows, int format, tile_pass p, vfloat out[TILE][ROW_VECTORS]) {
    const int row_bytes = group_bytes(format) / GROUP, per_line = 64 / row_bytes;
    const float *x = (const float *)p.staged;
    vfloat sums[TILE][ROW_VECTORS] = {0}, w[ROW_VECTORS];
    for (int g = 0; g < p.groups; g++, x += rows * GROUP)
        for (int line = 0; line < GROUP; line += per_line, p.ahead += p.pace) {
            prefetch(&p);
            UNROLL for (int i = 0; i < per_line; i++, p.weights += row_bytes) {
                UNROLL for (int k = 0; k < PANELS_AT_ONCE; k++)
                    load_columns(w + k * SPAN, p.weights + k * p.apart, format);
                UNROLL for (int r = 0; r < rows; r++) {
                    vfloat input = splat(x[r * GROUP + line + i]);
                    UNROLL for (int v = 0; v < ROW_VECTORS; v++) sums[r][v] = multiply_add(w[v], input, sums[r][v]);
                }
            }
        }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < ROW_VECTORS; v++) out[r][v] = sums[r][v];
}

/* Add the products of one int8 group to `out`, and move the pass on to the next group. With one stream it prefetches as
 * tile_pass says. With several, which lie `apart`, it prefetches a line of each in turn from `ahead` on. */
INLINE void multiply_group(int rows, int streams, tile_pass *p, vfloat out[TILE][ROW_VECTORS]) {
    typedef int32_t __attribute__((may_alias)) pair;
    const pair *x = (const pair *)p->staged;
    const char *scales = p->weights;
    p->weights += PANEL * 2;
    p->staged += rows * staged_group_bytes(INT8);
    if (streams == 1) {
        prefetch(p);
        p->ahead += p->pace / 2;
    }
    vint sums[TILE][ROW_VECTORS] = {0}, w[ROW_VECTORS];
    _Pragma("GCC unroll 1") for (size_t line = 0; line < GROUP / 4; line++) {
        if (streams == 1) {
            prefetch(p);
            p->ahead += p->pace;
        } else {
            __builtin_prefetch(p->ahead + line % streams * p->apart + line / streams * 64);
        }
        UNROLL for (int i = 0; i < 2; i++, p->weights += PANEL * 2) {
            UNROLL for (int v = 0; v < ROW_VECTORS; v++)
                w[v] = load_int8_pairs(p->weights + v / SPAN * p->apart + v % SPAN * LANES * 2);
            UNROLL for (int r = 0; r < rows; r++) {
                vint input = x[r * GROUP / 2 + 2 * line + i] + (vint){0};
                UNROLL for (int v = 0; v < ROW_VECTORS; v++) sums[r][v] = add_pair_products(sums[r][v], w[v], input);
            }
        }
    }
    vfloat scale[ROW_VECTORS];
    UNROLL for (int k = 0; k < PANELS_AT_ONCE; k++) load_columns(scale + k * SPAN, scales + k * p->apart, BFLOAT16);
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < ROW_VECTORS; v++)
        out[r][v] = multiply_add(to_float(sums[r][v]), scale[v], out[r][v]);
}

INLINE void multiply_int8(int rows, tile_pass p, vfloat out[TILE][ROW_VECTORS]) {
    memset(out, 0, rows * sizeof *out);
    for (int g = 0; g < p.groups; g++) multiply_group(rows, 1, &p, out);
}

/* The same for STREAMS panels, a group of each in turn. Each turn prefetches its share of every stream's next group. */
INLINE void multiply_streams(int rows, tile_pass p, vfloat out[STREAMS][TILE][ROW_VECTORS]) {
    for (int k = 0; k < STREAMS; k++) memset(out[k], 0, rows * sizeof **out);
    for (int g = 0; g < p.groups; g++, p.weights += group_bytes(INT8), p.staged += rows * staged_group_bytes(INT8))
        _Pragma("GCC unroll 1") for (int k = 0; k < STREAMS; k++) {
            const char *next = p.weights + group_bytes(INT8);
            tile_pass turn = p;
            turn.weights += k * p.apart;
            turn.ahead = next + k * (PANEL * GROUP / STREAMS);
            __builtin_prefetch(next + k * p.apart + PANEL * GROUP); /* the scales make a group half a line longer */
            multiply_group(rows, STREAMS, &turn, out[k]);
        }
}

static __attribute__((noinline)) void multiply(int rows, int format, const tile_pass *p,
                                               vfloat out[TILE][ROW_VECTORS]) {
    switch (format) {
        case INT8: WITH_TILE_ROWS(rows, multiply_int8, *p, out); break;
        case BFLOAT16: WITH_TILE_ROWS(rows, multiply_floats, BFLOAT16, *p, out); break;
        case FLOAT16: WITH_TILE_ROWS(rows, multiply_floats, FLOAT16, *p, out); break;
        default: WITH_TILE_ROWS(rows, multiply_floats, FLOAT32, *p, out); break;
    }
}

INLINE int panel_outputs(const linear_args *a) { return a->gated ? PANEL / 2 : PANEL; }

INLINE void finish_row(const linear_job *job, int row, int panel, vfloat y[SPAN]) {
    const linear_args *a = &job->args;
    for (int v = 0; v < SPAN; v++) {
        if (a->format == INT8)
            y[v] = y[v] * job->scales[row] + load(a->correction + panel * PANEL + v * LANES) * job->along[row];
        if (a->bias) y[v] += load(a->bias + panel * PANEL + v * LANES);
    }
#if SPAN == 1
    if (a->gated) y[0] = apply_gating(&a->gating, y[0], swap_halves(y[0]));
#else
    if (a->gated)
        for (int v = 0; v < SPAN / 2; v++) y[v] = apply_gating(&a->gating, y[v], y[v + SPAN / 2]);
#endif
    for (int v = 0; v < SPAN; v++) y[v] *= a->scale;

    int column = panel * panel_outputs(a), width = min_int(panel_outputs(a), a->outputs - column), i = 0;
    size_t at = (size_t)row * a->outputs + column;
    for (; i + LANES <= width; i += LANES)
        store(a->out + at + i, y[i / LANES] + (a->residual ? load(a->residual + at + i) : splat(0)));
    for (; i < width; i++) a->out[at + i] = y[i / LANES][i % LANES] + (a->residual ? a->residual[at + i] : 0);
}

INLINE int panel_count(const linear_args *a) { return ceil_div(a->outputs, panel_outputs(a)); }

/* What finish_row reads is small, but in a pass through the model it is as cold as the weights. */
INLINE void prefetch_finish(const linear_args *a, int panel) {
    if (a->format == INT8) __builtin_prefetch(a->correction + panel * PANEL);
    if (a->bias) __builtin_prefetch(a->bias + panel * PANEL);
}

/* Multiply one or two rows by STREAMS runs of `count` int8 panels each, which follow each other from `base` on. */
static __attribute__((noinline)) void stream_panels(const linear_job *job, int base, int count) {
    const linear_args *a = &job->args;
    size_t panel_bytes = job->groups * group_bytes(INT8);
    tile_pass pass = {.staged = job->staged, .apart = count * panel_bytes, .groups = job->groups};
    vfloat sums[STREAMS][TILE][ROW_VECTORS];
    for (size_t at = 0; at < group_bytes(INT8); at += 64)
        for (int k = 0; k < STREAMS; k++) __builtin_prefetch(a->weights + (base + k * count) * panel_bytes + at);
    for (int panel = base; panel < base + count; panel++) {
        for (int k = 0; k < STREAMS; k++) prefetch_finish(a, panel + k * count);
        pass.weights = a->weights + panel * panel_bytes;
        if (a->rows == 1)
            multiply_streams(1, pass, sums);
        else
            multiply_streams(2, pass, sums);
        for (int k = 0; k < STREAMS; k++)
            for (int r = 0; r < a->rows; r++) finish_row(job, r, panel + k * count, sums[k][r]);
    }
}

/* Items are sets of PANELS_AT_ONCE panels. If the last panel has no partner, it is multiplied twice. */
static void multiply_panels(const void *context, int begin, int end) {
    const linear_job *job = context;
    const linear_args *a = &job->args;
    size_t panel_bytes = job->groups * group_bytes(a->format);
    vfloat sums[TILE][ROW_VECTORS];
    /* Only one or two rows gain from more streams. Where panels go in pairs, there are two streams already. */
    while (PANELS_AT_ONCE == 1 && a->format == INT8 && a->rows <= 2 && end - begin >= STREAMS) {
        int each = (end - begin) / STREAMS;
        if (each % 2 == 0) each--; /* streams that are a multiple of a large power of two apart slow each other down */
        stream_panels(job, begin, each);
        begin += STREAMS * each;
    }
    if (begin == end) return;
    /* Partners come from the two halves of the range, so that each half is one unbroken stream. */
    int base = begin * PANELS_AT_ONCE, count = end - begin, panels = min_int(end * PANELS_AT_ONCE, panel_count(a));
    for (int at = 0; at < PREFETCH_DISTANCE; at += 64)
        for (int k = 0; k < PANELS_AT_ONCE; k++) __builtin_prefetch(a->weights + (base + k * count) * panel_bytes + at);
    for (int panel = base; panel < base + count; panel++)
        for (int tile = 0; tile < job->tiles; tile++) {
            int first = tile_start(tile, a->rows), height = tile_start(tile + 1, a->rows) - first;
            int partner = PANELS_AT_ONCE > 1 && panel + count < panels ? count : 0;
            const char *weights = a->weights + panel * panel_bytes;
            /* If there are several tiles, each prefetches its share of the next panel, so memory is never idle. */
            size_t lead = job->tiles == 1 ? PREFETCH_DISTANCE : panel_bytes + tile * panel_bytes / job->tiles;
            tile_pass pass = {
                .weights = weights,
                .staged = job->staged + first * staged_row_bytes(job),
                .ahead = weights + lead,
                .apart = partner * panel_bytes,
                .groups = job->groups,
                .pace = ceil_div(64, job->tiles),
            };
            prefetch_finish(a, panel);
            if (partner) prefetch_finish(a, panel + partner);
            multiply(height, a->format, &pass, sums);
            for (int r = 0; r < height; r++) {
                finish_row(job, first + r, panel, sums[r]);
                if (partner) finish_row(job, first + r, panel + partner, sums[r] + ROW_VECTORS - SPAN);
            }
        }
}

typedef struct {
    const linear_job *matrices;
    int items_each;
} product_job;

/* The items of each matrix follow those of the matrix before it. */
static void multiply_matrices(const void *context, int begin, int end) {
    const product_job *job = context;
    for (int matrix = begin / job->items_each; matrix * job->items_each < end; matrix++) {
        int first = matrix * job->items_each;
        multiply_panels(job->matrices + matrix, max_int(begin - first, 0), min_int(end - first, job->items_each));
    }
}

/* Multiply matrices of one shape and format by their staged rows, in one parallel job. */
static void multiply_staged(const linear_job *matrices, int count) {
    product_job job = {matrices, ceil_div(panel_count(&matrices->args), PANELS_AT_ONCE)};
    int items = count * job.items_each;
    int item_bytes = PANELS_AT_ONCE * matrices->groups * group_bytes(matrices->args.format);
    int run = min_int(RUN_BYTES / item_bytes, ceil_div(items, pool_size()));
    parallel_for(multiply_matrices, &job, items, max_int(ceil_div(GRAIN_BYTES, item_bytes), run));
}

static bool linear(const linear_args *a) {
    linear_job job = allocate_linear_job(a, tile_count(a->rows));
    if (!job.staged) return false;
    parallel_for(stage_tiles, &job, job.tiles, 1);
    multiply_staged(&job, 1);
    free(job.staged);
    return true;
}
