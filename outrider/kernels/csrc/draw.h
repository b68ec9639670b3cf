/* Drawing a token from each row of logits: temperature, top-k, top-p, min-p, keyed Gumbel noise, argmax. */
#pragma once

#include <float.h>

#define SHORTLIST 2048 /* the most scores that a search copies out of a row */

typedef struct {
    draw_args args;
    float *scratch; /* [rows][2][padded] */
    int padded;
} draw_job;

INLINE vuint scramble(vuint x) {
    x = (x ^ x >> 16) * 0x21f0aaadu;
    x = (x ^ x >> 15) * 0x735a2d97u;
    return x ^ x >> 15;
}

/* The same noise as noise.py. */
INLINE vfloat gumbel(vuint tokens, const draw_rule *rule) {
    vuint hash = scramble(scramble(tokens ^ rule->key_low) + rule->key_high);
    vfloat uniform = vmin((to_float((vint)(hash >> 1)) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
    /* -log1p(-uniform): the quotient undoes the rounding of 1 - uniform. */
    vfloat rest = 1.0f - uniform;
    return -vlog(choose(rest == 1.0f, uniform, vlog(rest) * uniform / (rest - 1.0f)));
}

typedef struct {
    double mass; /* the scores' total weight; without weights, their number */
    int count;
} tally;

/* Of the scores at or above `floor`. */
INLINE tally tally_from(float floor, const float *scores, const float *weights, int count) {
    double mass = 0;
    vint counts = {0};
    for (int block = 0; block < count; block += 512) { /* short float sums lose no small weights */
        vfloat sum = {0};
        for (int i = block; i < min_int(block + 512, count); i += LANES) {
            vint is_above = load(scores + i) >= floor;
            counts -= is_above;
            if (weights) sum += choose(is_above, load(weights + i), splat(0));
        }
        if (weights) mass += sum_lanes(sum);
    }
    int total = 0;
    for (int i = 0; i < LANES; i++) total += counts[i];
    return (tally){weights ? mass : total, total};
}

INLINE void keep_from(float floor, float *scores, int count) {
    for (int i = 0; i < count; i += LANES)
        store(scores + i, choose(load(scores + i) < floor, splat(-INFINITY), load(scores + i)));
}

/* A search for the highest floor from which the scores reach `mass`. Scores are at most 0, so their bit patterns grow
 * as they fall, and can be bisected, which needs no sort. The floor's bits are from `high` to `low`, inclusive. */
typedef struct {
    double mass;
    uint32_t high, low;
    tally above_high;
    int count_from_low;
} floor_search;

INLINE void try_floor(floor_search *search, uint32_t floor, const float *scores, const float *weights, int count) {
    if (floor < search->high || floor >= search->low) return;
    tally found = tally_from(bits_float(floor), scores, weights, count);
    if (found.mass >= search->mass) {
        search->low = floor;
        search->count_from_low = found.count;
    } else {
        search->high = floor + 1;
        search->above_high = found;
    }
}

INLINE void bisect(floor_search *search, const float *scores, const float *weights, int count) {
    try_floor(search, search->high + (search->low - search->high) / 2, scores, weights, count);
}

/* Finish a search on a copy of the scores that are still in question, which must be finite and fit in the copy. */
INLINE uint32_t floor_of_shortlist(floor_search search, const float *scores, const float *weights, int count) {
    float listed_scores[SHORTLIST + LANES], listed_weights[SHORTLIST + LANES];
    float high = bits_float(search.high), low = bits_float(search.low);
    int listed = 0;
    for (int i = 0; i < count; i += LANES) {
        unsigned lanes = lane_bits((load(scores + i) <= high) & (load(scores + i) >= low));
        for (; lanes && listed < SHORTLIST; lanes &= lanes - 1, listed++) {
            listed_scores[listed] = scores[i + __builtin_ctz(lanes)];
            if (weights) listed_weights[listed] = weights[i + __builtin_ctz(lanes)];
        }
    }
    store(listed_scores + listed, splat(-INFINITY));
    store(listed_weights + listed, splat(0));
    search.mass -= search.above_high.mass;
    while (search.high < search.low)
        bisect(&search, listed_scores, weights ? listed_weights : NULL, round_up(listed, LANES));
    return search.low;
}

/* Keep the fewest top scores, and their ties, that reach `mass`. Passes over the whole row narrow the search only
 * until few scores are in question. */
INLINE void keep_top(double mass, float *scores, const float *weights, int count) {
    floor_search search = {.mass = mass, .high = float_bits(-0.0f), .low = float_bits(-INFINITY)};
    try_floor(&search, float_bits(-8.0f), scores, weights, count); /* most filters end above this */
    try_floor(&search, float_bits(-FLT_MAX), scores, weights, count);
    int few = min_int(SHORTLIST, count / 8);
    /* Scores are spread more evenly over values than over bit patterns, so the first steps halve the values. */
    for (int step = 0; search.high < search.low && search.count_from_low - search.above_high.count > few; step++) {
        float high = bits_float(search.high), middle = fmaxf((high + bits_float(search.low)) / 2, 2 * high - 8);
        if (step < 12)
            try_floor(&search, float_bits(middle), scores, weights, count);
        else
            bisect(&search, scores, weights, count);
    }
    if (search.high < search.low) {
        uint32_t floor = floor_of_shortlist(search, scores, weights, count);
        if (weights) { /* the shortlist's sums round differently, so the row's own sums have the last word */
            try_floor(&search, floor, scores, weights, count);
            try_floor(&search, floor - 1, scores, weights, count);
            while (search.high < search.low) bisect(&search, scores, weights, count);
        } else {
            search.low = floor;
        }
    }
    keep_from(bits_float(search.low), scores, count);
}

INLINE bool has_filter(const draw_rule *rule) {
    return rule->temperature > 0 && (rule->top_k > 0 || rule->top_p < 1 || rule->min_p > 0);
}

/* After a filter, most vectors are -inf throughout, and need neither weights nor noise. Without one, looking for such
 * vectors costs more than it saves. */
INLINE bool is_dropped(vfloat scores, bool is_filtered) { return is_filtered && !lane_bits(scores != -INFINITY); }

/* The first token that has `score`, or else the last token. */
INLINE int first_with(float score, const float *scores, int vocab) {
    for (int i = 0; i < vocab; i += LANES) {
        unsigned lanes = lane_bits(load(scores + i) == score);
        if (lanes) return min_int(i + __builtin_ctz(lanes), vocab - 1);
    }
    return vocab - 1;
}

INLINE void add_noise(draw_rule rule, float *scores, int padded, bool is_filtered) {
    vuint tokens;
    for (int i = 0; i < LANES; i++) tokens[i] = i;
    for (int i = 0; i < padded; i += LANES, tokens += LANES)
        if (!is_dropped(load(scores + i), is_filtered)) store(scores + i, load(scores + i) + gumbel(tokens, &rule));
}

static void perturb(const draw_rule *rule, float *scores, float *weights, int vocab, int padded) {
    float most = max_of(scores, padded);
    for (int i = 0; i < padded; i += LANES) store(scores + i, (load(scores + i) - most) / rule->temperature);
    bool has_top_k = rule->top_k > 0 && rule->top_k < vocab;
    if (has_top_k) keep_top(rule->top_k, scores, NULL, padded);
    if (rule->top_p < 1) {
        for (int i = 0; i < padded; i += LANES)
            store(weights + i, is_dropped(load(scores + i), has_top_k) ? splat(0) : vexp(load(scores + i)));
        keep_top(rule->top_p * tally_from(-INFINITY, scores, weights, padded).mass, scores, weights, padded);
    }
    if (rule->min_p > 0) keep_from(logf(rule->min_p), scores, padded);
    /* With a constant, the loop for rows that have no filter is compiled without a branch. */
    if (has_filter(rule))
        add_noise(*rule, scores, padded, true);
    else
        add_noise(*rule, scores, padded, false);
}

static void draw_rows(const void *context, int begin, int end) {
    const draw_job *job = context;
    const draw_args *a = &job->args;
    int padded = job->padded;
    float *scores = job->scratch + (size_t)begin * 2 * padded;
    for (int row = begin; row < end; row++) {
        memcpy(scores, a->logits + (size_t)row * a->stride, a->vocab * sizeof(float));
        for (int i = a->vocab; i < padded; i++) scores[i] = -INFINITY;
        if (a->rules[row].temperature > 0) perturb(&a->rules[row], scores, scores + padded, a->vocab, padded);

        float most = max_of(scores, padded);
        bool is_filtered = has_filter(&a->rules[row]);
        vfloat total = {0};
        for (int i = 0; i < padded; i += LANES)
            if (!is_dropped(load(scores + i), is_filtered)) total += vexp(load(scores + i) - most);
        for (int rank = 0; rank < a->count; rank++) {
            float best = rank ? max_of(scores, padded) : most;
            int token = first_with(best, scores, a->vocab);
            a->tokens[row * a->count + rank] = token;
            a->confidences[row * a->count + rank] = expf(best - most) / sum_lanes(total);
            scores[token] = -INFINITY;
        }
    }
}

static bool draw(const draw_args *a) {
    draw_job job = {.args = *a, .padded = round_up(a->vocab, LANES)};
    job.scratch = allocate((size_t)a->rows * 2 * job.padded * sizeof(float));
    if (!job.scratch) return false;
    parallel_for(draw_rows, &job, a->rows, 1);
    free(job.scratch);
    return true;
}
