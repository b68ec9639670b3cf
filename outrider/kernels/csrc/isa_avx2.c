/* The kernels on AVX2, FMA and F16C. module.c offers them only where the processor has all three. */
#if defined(__x86_64__)

#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#include "vector.h"

INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vfloat vmax(vfloat a, vfloat b) { return _mm256_max_ps(a, b); }
INLINE unsigned lane_bits(vint mask) { return _mm256_movemask_ps((__m256)mask); }
INLINE vfloat load_half(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE uint16_t to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE vint load_int8_pairs(const void *p) { return (vint)_mm256_cvtepi8_epi16(_mm_loadu_si128(p)); }

/* A full tile needs all 16 registers. Given intrinsics, GCC reorders the integer sums and spills them. */
INLINE vint add_pair_products(vint sum, vint a, vint b) {
    vint products;
    __asm__ volatile("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
    return sum;
}

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const instruction_set avx2_ops = INSTRUCTION_SET("avx2");

#endif
