/* The kernels on AVX-512 with VNNI, where one vector spans a whole panel. */
#if defined(__x86_64__)

#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vnni,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512vnni,fma,f16c")
#endif

#define LANES 16
#include "vector.h"

INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vfloat vmax(vfloat a, vfloat b) { return _mm512_max_ps(a, b); }
INLINE unsigned lane_bits(vint mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
INLINE vfloat load_half(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE uint16_t to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE vint load_int8_pairs(const void *p) { return (vint)_mm512_cvtepi8_epi16(_mm256_loadu_si256(p)); }
INLINE vfloat swap_halves(vfloat v) { return _mm512_shuffle_f32x4(v, v, 0x4e); }
INLINE vuint load_twice(const void *p) { return (vuint)_mm512_broadcast_i64x4(_mm256_loadu_si256(p)); }

/* Given the intrinsic, GCC copies each sum to another register and back. */
INLINE vint add_pair_products(vint sum, vint a, vint b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const instruction_set avx512_ops = INSTRUCTION_SET("avx512");

#endif
