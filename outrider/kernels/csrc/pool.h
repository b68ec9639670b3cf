/* A thread pool for kernels that last microseconds. */
#pragma once

typedef void (*range_fn)(const void *context, int begin, int end);

/* Grow the pool to `threads`, counting the caller. Returns the size reached. */
int pool_grow(int threads);
int pool_size(void);

/* Cover [0, count) with calls to `fn`, each of at least `grain` items, except for the last.
 * Which thread takes which range varies, so an item's result must not depend on its range. */
void parallel_for(range_fn fn, const void *context, int count, int grain);
