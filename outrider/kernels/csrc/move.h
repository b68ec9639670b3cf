/* Copying keys and values from slots to slots, which compacts the accepted path of a tree. */
#pragma once

#include "ops.h"

/* `layers` are attention operations. Every source is read before any slot is written. Returns false if it ran out of
 * memory. */
bool move_slots(const operation *layers, int count, const int64_t *sources, const int64_t *destinations, int slots);
