/* All of the kernels. Each isa_*.c includes this file once it has defined its vector primitives. */
#pragma once

#include "vector_math.h"

#include "attention.h"
#include "delta_net.h"
#include "draw.h"
#include "elementwise.h"
#include "experts.h"
#include "linear.h"
#include "pack.h"

#define INSTRUCTION_SET(name) {name, pack, linear, attention, experts, delta_net, add_norm, gate, draw}
