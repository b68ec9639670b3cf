/* Drawing a token from each row of logits: temperature, top-k, top-p, min-p, keyed Gumbel noise, argmax. */
#pragma once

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

/* The total weight of the scores at or above `floor`; without `weights`, their number. */
INLINE double mass_from(float floor, const float *scores, const float *weights, int count) {
    double mass = 0;
    for (int block = 0; block < count; block += 512) { /* short float sums lose no small weights */
        vfloat sum = {0};
        for (int i = block; i < min_int(block + 512, count); i += LANES)
            sum += choose(load(scores + i) >= floor, weights ? load(weights + i) : splat(1), splat(0));
        mass += sum_lanes(sum);
    }
    return mass;
}

INLINE void keep_from(float floor, float *scores, int count) {
    for (int i = 0; i < count; i += LANES)
        store(scores + i, choose(load(scores + i) < floor, splat(-INFINITY), load(scores + i)));
}

/* Keep the fewest top scores, and their ties, that reach `mass`. Scores are at most 0, so their bit
 * patterns are ordered and can be bisected, which needs no sort. */
INLINE void keep_top(double mass, float *scores, const float *weights, int count) {
    uint32_t high = float_bits(-0.0f), low = float_bits(-INFINITY);
    while (high < low) {
        uint32_t middle = high + (low - high) / 2;
        if (mass_from(bits_float(middle), scores, weights, count) >= mass)
            low = middle;
        else
            high = middle + 1;
    }
    keep_from(bits_float(low), scores, count);
}

static void perturb(const draw_rule *rule, float *scores, float *weights, int vocab, int padded) {
    float most = max_of(scores, padded);
    for (int i = 0; i < padded; i += LANES) store(scores + i, (load(scores + i) - most) / rule->temperature);
    if (rule->top_k > 0 && rule->top_k < vocab) keep_top(rule->top_k, scores, NULL, padded);
    if (rule->top_p < 1) {
        for (int i = 0; i < padded; i += LANES) store(weights + i, vexp(load(scores + i)));
        keep_top(rule->top_p * mass_from(-INFINITY, scores, weights, padded), scores, weights, padded);
    }
    if (rule->min_p > 0) keep_from(logf(rule->min_p), scores, padded);
    vuint tokens;
    for (int i = 0; i < LANES; i++) tokens[i] = i;
    for (int i = 0; i < padded; i += LANES, tokens += LANES) store(scores + i, load(scores + i) + gumbel(tokens, rule));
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
        vfloat total = {0};
        for (int i = 0; i < padded; i += LANES) total += vexp(load(scores + i) - most);
        for (int rank = 0; rank < a->count; rank++) {
            float best = rank ? max_of(scores, padded) : most;
            int token = 0;
            while (token < a->vocab - 1 && scores[token] != best) token++;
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
