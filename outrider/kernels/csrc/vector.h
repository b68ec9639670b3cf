/* Vectors of LANES 32-bit elements. The kernels are written once against these types; each isa_*.c
 * sets LANES, defines the few primitives that need an instruction of their own, and includes them. */
#pragma once

#include "ops.h"
#include "pool.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define SPAN (PANEL / LANES) /* vectors across a panel, or a page */
/* Where a panel is one vector, two panels are multiplied together. Each input that is loaded then serves two products,
 * and there are twice as many sums in flight. */
#define PANELS_AT_ONCE (SPAN == 1 ? 2 : 1)
#define ROW_VECTORS (PANELS_AT_ONCE * SPAN) /* vectors of sums for a row */
#define TILE (SPAN == 1 ? 10 : 6)           /* the most rows whose sums stay in registers together */
/* The height of tiles when the rows need several. A taller tile's inputs would overflow the first-level cache. */
#define SHORT_TILE 6

typedef float vfloat __attribute__((vector_size(4 * LANES)));
typedef int32_t vint __attribute__((vector_size(4 * LANES)));
typedef uint32_t vuint __attribute__((vector_size(4 * LANES)));
typedef float vunaligned __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

INLINE vfloat load(const void *p) { return *(const vunaligned *)p; }
INLINE void store(void *p, vfloat v) { *(vunaligned *)p = v; }

/* The same for the end of a row, where only `count` elements are left. The missing ones load as zeros. */
INLINE vfloat load_up_to(const float *p, int count) {
    if (count >= LANES) return load(p);
    float lanes[LANES] = {0};
    for (int i = 0; i < count; i++) lanes[i] = p[i];
    return load(lanes);
}

INLINE void store_up_to(float *p, vfloat v, int count) {
    if (count >= LANES)
        store(p, v);
    else
        for (int i = 0; i < count; i++) p[i] = v[i];
}

INLINE vfloat splat(float x) { return x - (vfloat){0}; }
INLINE vfloat to_float(vint v) { return __builtin_convertvector(v, vfloat); }
INLINE vfloat choose(vint mask, vfloat yes, vfloat no) { return (vfloat)((mask & (vint)yes) | (~mask & (vint)no)); }

INLINE uint32_t float_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return bits;
}

INLINE float bits_float(uint32_t bits) {
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

INLINE void *allocate(size_t bytes) { return aligned_alloc(64, (bytes / 64 + 1) * 64); }

/* Call `fn(n, ...)` with the row count as a constant, so that its sums become registers. */
#define TILE_CASE(n, fn, ...) \
    case n: fn(n <= TILE ? n : 1, __VA_ARGS__); break;
#define WITH_TILE_ROWS(rows, ...)                                                                               \
    switch (rows) {                                                                                             \
        TILE_CASE(1, __VA_ARGS__) TILE_CASE(2, __VA_ARGS__) TILE_CASE(3, __VA_ARGS__) TILE_CASE(4, __VA_ARGS__) \
        TILE_CASE(5, __VA_ARGS__) TILE_CASE(6, __VA_ARGS__) TILE_CASE(7, __VA_ARGS__) TILE_CASE(8, __VA_ARGS__) \
        TILE_CASE(9, __VA_ARGS__) TILE_CASE(10, __VA_ARGS__)                                                    \
    }

/* Rows are cut into tiles of nearly equal height: 13 rows make 4 + 4 + 5, not 6 + 6 + 1. */
INLINE int tile_count(int rows) { return rows <= TILE ? min_int(rows, 1) : ceil_div(rows, SHORT_TILE); }
INLINE int tile_start(int tile, int rows) { return (int)((int64_t)tile * rows / tile_count(rows)); }
INLINE int tile_of(int row, int rows) { return (int)(((int64_t)(row + 1) * tile_count(rows) - 1) / rows); }
