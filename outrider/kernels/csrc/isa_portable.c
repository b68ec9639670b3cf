/* The kernels on the compiler's generic 128-bit vectors, for any little-endian processor. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define LANES 4
#include "vector.h"

typedef int8_t vbytes __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
typedef int16_t vpairs __attribute__((vector_size(4 * LANES)));
typedef uint16_t vhalf __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return a * b + c; }
INLINE vfloat vmax(vfloat a, vfloat b) { return choose(a > b, a, b); }
INLINE unsigned lane_bits(vint mask) {
    vint bits = mask & (vint){1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
}

/* Finite values only: the exponent is rebased by a multiplication, which covers subnormals too. */
INLINE vfloat load_half(const void *p) {
    vuint bits = __builtin_convertvector(*(const vhalf *)p, vuint);
    return (vfloat)((bits & 0x7fff) << 13 | (bits & 0x8000) << 16) * 0x1p112f;
}

INLINE uint16_t to_half(float x) {
    uint32_t sign = float_bits(x) >> 16 & 0x8000, bits = float_bits(fabsf(x));
    if (fabsf(x) < 0x1p-14f) return sign | (uint32_t)rintf(fabsf(x) * 0x1p24f);
    bits += 0xfff + (bits >> 13 & 1); /* to nearest, ties to even */
    return sign | ((bits >> 13) - (112 << 10));
}

INLINE vint load_int8_pairs(const void *p) { return (vint) __builtin_convertvector(*(const vbytes *)p, vpairs); }
INLINE vint low_halves(vint v) { return (vint)((vuint)v << 16) >> 16; }

INLINE vint add_pair_products(vint sum, vint a, vint b) {
    return sum + low_halves(a) * low_halves(b) + (a >> 16) * (b >> 16);
}

#include "kernels.h"

const instruction_set portable_ops = INSTRUCTION_SET("portable");
