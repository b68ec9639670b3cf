/* Paged attention over trees.
 *
 * A sequence's cache is a list of entries: its context, then the nodes of its tree, parents first.
 * A row's result must not depend on the siblings that lie between its ancestors, so:
 *   - a score is one lane's sum over the head's dimensions, the same in any lane;
 *   - the softmax denominator gives each weight the lane of its position, not of its entry;
 *   - values are summed one entry after another, and a hidden entry adds an exact zero. */
#pragma once

_Static_assert(PAGE == PANEL, "a page of keys is read as a panel");

#define HALF_MAX 65504.0f
#define PAGES_AHEAD 4 /* pages are scattered and small, so each is prefetched long before it is read */

INLINE float *head_of(const attention_args *a, int row, int head) {
    size_t heads = a->shares_cache ? a->heads : a->heads + 2 * a->kv_heads;
    return a->qkv + (row * heads + head) * a->head_dim;
}

/* Stored values are always finite, so that a weight of zero gives a product of zero. */
INLINE uint16_t to_stored(float x) { return to_half(x < HALF_MAX ? (x > -HALF_MAX ? x : -HALF_MAX) : HALF_MAX); }

static void norm_and_rotate(const attention_args *a, float *restrict head, const float *norm, int position) {
    if (norm) rms_norm(head, head, norm, a->head_dim, a->eps);
    if (!a->rotary) return;
    const int pairs = a->pairs, distance = a->pair_distance;
    const float *cosines = a->rotary + (size_t)position * 2 * pairs, *sines = cosines + pairs;
    for (int i = 0; i < pairs; i++) {
        float low = head[i], high = head[i + distance];
        head[i] = low * cosines[i] - high * sines[i];
        head[i + distance] = high * cosines[i] + low * sines[i];
    }
}

/* Items are (KV head, row): rows of one page share cache lines, so threads take different heads. */
static void rotate_and_store(const void *context, int begin, int end) {
    const attention_args *a = context;
    for (int item = begin; item < end; item++) {
        int kv_head = item / a->layout.rows, row = item % a->layout.rows;
        float *key = head_of(a, row, a->heads + kv_head), *value = key + a->kv_heads * a->head_dim;
        norm_and_rotate(a, key, a->k_norm, a->layout.positions[row]);
        if (a->v_norm) rms_norm(value, value, a->v_norm, a->head_dim, a->eps);

        int page = a->layout.slots[row] / PAGE, offset = a->layout.slots[row] % PAGE;
        uint16_t *keys = key_page(a, kv_head, page) + offset;
        uint16_t *values = value_page(a, kv_head, page) + offset * value_width(a);
        for (int d = 0; d < a->head_dim; d++) keys[d * PAGE] = to_stored(key[d]);
        for (int d = 0; d < value_width(a); d++) values[d] = d < a->head_dim ? to_stored(value[d]) : 0;
    }
}

/* Up to TILE queries that read the same keys: (row, head) pairs of one sequence and one KV head. */
typedef struct {
    int sequence, kv_head, first_query, queries;
} query_tile;

typedef struct {
    attention_args args;
    query_tile *tiles;
    _Atomic bool *failed;
} attention_job;

/* `count` rows of PANEL halves, `stride` apart, from each of PANELS_AT_ONCE places. As much is prefetched from
 * `ahead`. */
typedef struct {
    const uint16_t *data[PANELS_AT_ONCE], *ahead[PANELS_AT_ONCE];
    int stride, count;
} columns;

/* sums[r] += Σ factors[r * factor_stride + i] * (row i of the columns), in order of i.
 * Both products of attention have this form. */
INLINE void accumulate(int rows, float *sums, size_t sum_stride, bool from_zero, const float *factors,
                       size_t factor_stride, columns c) {
    vfloat s[TILE][ROW_VECTORS], w[ROW_VECTORS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < ROW_VECTORS; v++)
        s[r][v] = from_zero ? splat(0) : load(sums + r * sum_stride + v * LANES);
    for (size_t i = 0; i < (size_t)c.count; i++) {
        UNROLL for (int k = 0; k < PANELS_AT_ONCE; k++) __builtin_prefetch(c.ahead[k] + i * PANEL);
        UNROLL for (int v = 0; v < ROW_VECTORS; v++)
            w[v] = load_half(c.data[v / SPAN] + i * c.stride + v % SPAN * LANES);
        UNROLL for (int r = 0; r < rows; r++) {
            vfloat factor = splat(factors[r * factor_stride + i]);
            UNROLL for (int v = 0; v < ROW_VECTORS; v++) s[r][v] = multiply_add(w[v], factor, s[r][v]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < ROW_VECTORS; v++)
        store(sums + r * sum_stride + v * LANES, s[r][v]);
}

/* Where a row's window starts, or 0 while the window still reaches back to the sinks. */
INLINE int first_position(const attention_args *a, int row) {
    return a->window && a->layout.positions[row] >= a->window ? a->layout.positions[row] + 1 - a->window + a->sinks : 0;
}

INLINE bool sees_node(const attention_args *a, int row, int node) {
    size_t words = a->layout.mask_words;
    return node < 32 * (int)words && ((uint32_t)a->layout.masks[row * words + node / 32] >> node % 32 & 1);
}

/* One past the last entry that a row sees, which is its own. */
INLINE int entry_end(const attention_args *a, int row) {
    for (int word = a->layout.mask_words - 1; word >= 0; word--) {
        uint32_t bits = a->layout.masks[(size_t)row * a->layout.mask_words + word];
        if (bits) return a->layout.contexts[row] + 32 * word + 32 - __builtin_clz(bits);
    }
    return a->layout.contexts[row];
}

/* Turn the scores of entries [begin, end) into weights. The range is whole pages, it includes all of the tree, and it
 * starts with the sinks' scores. Returns the denominator of the softmax. */
static float softmax(const attention_args *a, int row, int head, float *scores, int begin, int end) {
    int context = a->layout.contexts[row], first = first_position(a, row);
    for (int entry = begin + a->sinks; entry < min_int(first, context); entry++) scores[entry] = -INFINITY;
    for (int entry = context, position = context; entry < end; entry++)
        if (!sees_node(a, row, entry - context) || position++ < first) scores[entry] = -INFINITY;

    float most = max_of(scores + begin, end - begin), scale = a->scale;
    int whole = context / LANES * LANES;
    vfloat lanes = {0};
    for (int entry = begin; entry < end; entry += LANES) {
        vfloat weights = vexp((load(scores + entry) - most) * scale);
        store(scores + entry, weights);
        if (entry < whole) lanes += weights;
    }
    for (int entry = whole, position = whole; entry < end; entry++)
        if (entry < context || sees_node(a, row, entry - context)) lanes[position++ % LANES] += scores[entry];
    /* If this overflows, the row's result is 0, which is its limit. */
    float sink_weight = a->sink_logits ? expf(a->sink_logits[head] - most * scale) : 0;
    return sum_lanes(lanes) + sink_weight;
}

/* Both strides leave room for the extra sums of a last panel that has no partner and is multiplied twice. */
INLINE int sum_stride(const attention_args *a) { return round_up(a->head_dim, PANELS_AT_ONCE * PANEL); }
INLINE size_t score_stride(const attention_args *a) { return (size_t)a->layout.table_width * PAGE + PANEL; }

/* Score the sinks again, as if the row were the last of the first window, which starts right after them. */
static void score_sinks(const attention_args *a, int kv_head, const int32_t *table, float *query, float *scores) {
    norm_and_rotate(a, query, a->q_norm, a->window - 1);
    for (int first = 0; first < a->sinks; first += PAGE) {
        float page_scores[PANELS_AT_ONCE * PAGE];
        columns keys = {.stride = PAGE, .count = a->head_dim};
        for (int k = 0; k < PANELS_AT_ONCE; k++)
            keys.data[k] = keys.ahead[k] = key_page(a, kv_head, table[first / PAGE]);
        accumulate(1, page_scores, 0, true, query, 0, keys);
        memcpy(scores + first, page_scores, min_int(PAGE, a->sinks - first) * sizeof(float));
    }
}

INLINE void attend_tile(int queries, const attention_args *a, const query_tile *tile, float *scratch) {
    const int group = a->heads / a->kv_heads, dim = a->head_dim, width = sum_stride(a);
    const size_t stride = score_stride(a);
    const int32_t *table = a->layout.page_tables + (size_t)tile->sequence * a->layout.table_width;
    float *q = scratch, *sums = q + TILE * width, *scores = sums + TILE * width, totals[TILE];

    int rows[TILE], heads[TILE], begin = INT32_MAX, end = 0;
    for (int i = 0; i < queries; i++) {
        rows[i] = a->layout.row_starts[tile->sequence] + (tile->first_query + i) / group;
        heads[i] = tile->kv_head * group + (tile->first_query + i) % group;
        memcpy(q + i * width, head_of(a, rows[i], heads[i]), dim * sizeof(float));
        norm_and_rotate(a, q + i * width, a->q_norm, a->layout.positions[rows[i]]);
        begin = min_int(begin, min_int(first_position(a, rows[i]), a->layout.contexts[rows[i]]));
        end = max_int(end, entry_end(a, rows[i]));
    }
    /* Pages between the sinks and the window may have been freed. The sinks' pages are read in place of the last of
     * those pages. */
    int sink_pages = ceil_div(a->sinks, PAGE), first_page = max_int(0, begin / PAGE - sink_pages);
    int end_page = ceil_div(end, PAGE);
#define PAGE_AT(p) table[(p) - first_page < sink_pages ? (p) - first_page : (p)]
/* All the keys are read, and then all the values, whose pages are numbered on from `end_page`. */
#define READ_AT(p)                                           \
    ((p) < end_page ? key_page(a, tile->kv_head, PAGE_AT(p)) \
                    : value_page(a, tile->kv_head, PAGE_AT(min_int((p) - end_page + first_page, end_page - 1))))

    for (int p = first_page; p < end_page; p += PANELS_AT_ONCE) {
        columns keys = {.stride = PAGE, .count = dim};
        for (int k = 0; k < PANELS_AT_ONCE; k++) {
            keys.data[k] = READ_AT(min_int(p + k, end_page - 1));
            keys.ahead[k] = READ_AT(p + k + PAGES_AHEAD);
        }
        accumulate(queries, scores + p * PAGE, stride, true, q, width, keys);
    }
    for (int i = 0; i < queries; i++) {
        float *own = scores + i * stride;
        if (a->sinks && first_position(a, rows[i]))
            score_sinks(a, tile->kv_head, table, head_of(a, rows[i], heads[i]), own + first_page * PAGE);
        totals[i] = softmax(a, rows[i], heads[i], own, first_page * PAGE, end_page * PAGE);
    }

    memset(sums, 0, queries * width * sizeof(float));
    for (int p = first_page; p < end_page; p++) {
        const uint16_t *page = READ_AT(p - first_page + end_page);
        const uint16_t *ahead = READ_AT(p - first_page + end_page + PAGES_AHEAD);
        columns values = {.stride = value_width(a), .count = min_int(PAGE, end - p * PAGE)};
        for (int d = 0; d < width; d += PANELS_AT_ONCE * PANEL) {
            for (int k = 0; k < PANELS_AT_ONCE; k++) {
                int from = min_int(d + k * PANEL, values.stride - PANEL);
                values.data[k] = page + from;
                values.ahead[k] = ahead + from * PAGE;
            }
            accumulate(queries, sums + d, width, false, scores + p * PAGE, stride, values);
        }
    }
    for (int i = 0; i < queries; i++) {
        float *out = a->out + ((size_t)rows[i] * a->heads + heads[i]) * dim;
        for (int d = 0; d < dim; d++) out[d] = sums[i * width + d] / totals[i];
    }
#undef READ_AT
#undef PAGE_AT
}

static void attend_tiles(const void *context, int begin, int end) {
    const attention_job *job = context;
    const attention_args *a = &job->args;
    float *scratch = allocate(TILE * (2 * sum_stride(a) + score_stride(a)) * sizeof(float));
    if (!scratch) {
        *job->failed = true;
        return;
    }
    for (int t = begin; t < end; t++) WITH_TILE_ROWS(job->tiles[t].queries, attend_tile, a, &job->tiles[t], scratch);
    free(scratch);
}

static bool attention(const attention_args *a) {
    int group = a->heads / a->kv_heads, count = 0;
    _Atomic bool failed = false;
    size_t most_tiles = (size_t)a->kv_heads * (a->layout.rows * group / SHORT_TILE + a->layout.sequences);
    attention_job job = {.args = *a, .tiles = allocate(most_tiles * sizeof(query_tile)), .failed = &failed};
    if (!job.tiles) return false;
    for (int kv_head = 0; kv_head < a->kv_heads; kv_head++)
        for (int sequence = 0; sequence < a->layout.sequences; sequence++) {
            int queries = (a->layout.row_starts[sequence + 1] - a->layout.row_starts[sequence]) * group;
            for (int t = 0; t < tile_count(queries); t++) {
                int first = tile_start(t, queries);
                job.tiles[count++] = (query_tile){sequence, kv_head, first, tile_start(t + 1, queries) - first};
            }
        }
    if (!a->shares_cache) parallel_for(rotate_and_store, a, a->kv_heads * a->layout.rows, 8);
    parallel_for(attend_tiles, &job, count, 1);
    free(job.tiles);
    return !failed;
}
