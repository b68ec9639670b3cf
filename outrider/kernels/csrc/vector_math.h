/* Elementary functions and reductions on vectors. Lanes influence one another only in the
 * reductions, so a value gives the same result in any lane. */
#pragma once

#define ROUNDING_SHIFT 0x1.8p23f /* adding it leaves the nearest integer in the low bits */

INLINE vfloat vmin(vfloat a, vfloat b) { return -vmax(-a, -b); }
INLINE vfloat vabs(vfloat v) { return (vfloat)((vint)v & 0x7fffffff); }
INLINE vint round_to_int(vfloat v) { return (vint)(v + ROUNDING_SHIFT) - (vint)splat(ROUNDING_SHIFT); }

INLINE float sum_lanes(vfloat v) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

INLINE float max_lanes(vfloat v) {
    float most = v[0];
    for (int i = 1; i < LANES; i++) most = v[i] > most ? v[i] : most;
    return most;
}

/* `count` is a multiple of LANES. */
INLINE float max_of(const float *x, int count) {
    vfloat most = splat(-INFINITY);
    for (int i = 0; i < count; i += LANES) most = vmax(load(x + i), most);
    return max_lanes(most);
}

INLINE float max_magnitude(const float *x, int count) {
    vfloat most = {0};
    for (int i = 0; i < count; i += LANES) most = vmax(vabs(load(x + i)), most);
    return max_lanes(most);
}

/* Exactly 0 below -60, which keeps subnormals out of the products that follow. */
INLINE vfloat vexp(vfloat x) {
    vint vanishes = x < -60.0f;
    x = vmin(splat(87.0f), x);
    vint twos = round_to_int(x * 1.44269504f);
    vfloat n = to_float(twos);
    vfloat r = multiply_add(n, splat(-1.42860682e-6f), multiply_add(n, splat(-0.693145752f), x));
    vfloat series = splat(1.0f / 720);
    const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    UNROLL for (int i = 0; i < 6; i++) series = multiply_add(series, r, splat(terms[i]));
    return choose(vanishes, splat(0), series * (vfloat)(((vuint)twos + 127) << 23));
}

/* For positive, normal x: log(2^n m) = n log 2 + 2 atanh((m - 1) / (m + 1)), m within √2 of 1. */
INLINE vfloat vlog(vfloat x) {
    vint twos = ((vint)x - (int32_t)float_bits(0.70710678f)) >> 23;
    vfloat m = (vfloat)((vuint)x - ((vuint)twos << 23));
    vfloat z = (m - 1.0f) / (m + 1.0f), series = splat(2.0f / 9);
    const float terms[] = {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f};
    UNROLL for (int i = 0; i < 4; i++) series = multiply_add(series, z * z, splat(terms[i]));
    return multiply_add(to_float(twos), splat(0.693147181f), series * z);
}

INLINE vfloat sigmoid(vfloat x) { return 1.0f / (1.0f + vexp(-x)); }
INLINE vfloat silu(vfloat x) { return x / (1.0f + vexp(-x)); }

/* vmin and vmax return their second argument if it is NaN, so the limits do not hide one. */
INLINE vfloat apply_gating(const gating *g, vfloat gate, vfloat up) {
    gate = vmin(splat(g->limit), gate);
    up = vmax(splat(-g->limit), vmin(splat(g->limit), up));
    vfloat exponent = -gate * (g->slope + g->cubic * gate * gate);
    /* A cubic grows so quickly that ordinary gates would give subnormal results, which slow the next product. */
    if (g->cubic != 0) exponent = vmin(splat(60.0f), exponent);
    return gate / (1.0f + vexp(exponent)) * (up + g->offset);
}

/* `count` is a multiple of LANES. */
static float dot(const float *a, const float *b, int count) {
    vfloat sum = {0};
    for (int i = 0; i < count; i += LANES) sum = multiply_add(load(a + i), load(b + i), sum);
    return sum_lanes(sum);
}

static void rms_norm(float *out, const float *x, const float *weight, int count, float eps) {
    vfloat squares = {0};
    int i = 0;
    for (; i + LANES <= count; i += LANES) squares = multiply_add(load(x + i), load(x + i), squares);
    float sum = sum_lanes(squares);
    for (; i < count; i++) sum += x[i] * x[i];
    float scale = 1.0f / sqrtf(sum / count + eps);
    for (i = 0; i < count; i++) out[i] = x[i] * scale * weight[i];
}
