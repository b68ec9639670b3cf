/* Linear attention by the gated delta rule, on trees.
 *
 * A call is planned as *steps*, each of which takes one token from its parent's state to its own. A sequence's steps
 * are first the accepted nodes of its last tree and its plain rows, which advance its stored state, and then the nodes
 * of its new tree, which work on copies. Every step runs the same code on the same numbers as it would in plain
 * decoding.
 *
 * The value columns of a head's memory do not depend on each other. So a block of PANEL columns stays in the
 * first-level cache through all of a sequence's steps, and the stored state is read and written once in a call. */
#pragma once

#define NONE (-1)
#define PARTIAL_SUMS 4 /* a sum over the key's dimensions is split this many ways, to keep the multipliers busy */
#define GRAIN_HEADS 16 /* fewer heads than this are not worth handing to another thread */
#define GRAIN_BLOCKS 4 /* nor are fewer blocks */

typedef struct {
    const float *input;
    int sequence;
    int parent;     /* a step, or NONE for the state that the slot had before the call */
    int row;        /* the row of the output, or NONE if an earlier call has given that */
    int last_child; /* a step, or NONE */
    int copy;       /* the copy of the block that holds the state after this step, or NONE for the stored block */
} delta_step;

typedef struct {
    delta_net_args args;
    int channels, inputs;       /* as in DeltaNetSpec */
    int key_width, value_width; /* key_dim and value_dim, rounded up to PANEL */
    delta_step *steps;
    int step_count, copies;
    int *step_starts; /* [sequences + 1] */
    int *tree_starts; /* [sequences]: the first step that leaves the stored state as it is */
    /* What each step needs, with a head's steps together: */
    float *queries, *keys; /* [key_heads, steps, key_width] */
    float *values;         /* [value_heads, steps, value_width]; the recurrence replaces them with its outputs */
    float *decays, *betas; /* [value_heads, steps] */
    _Atomic bool *failed;
} delta_job;

INLINE float *recent_of(const delta_job *job, int slot) {
    return job->args.recent + (size_t)slot * (job->args.taps - 1) * job->channels;
}

INLINE float *node_of(const delta_job *job, int slot, int node) {
    return job->args.nodes + ((size_t)slot * job->args.max_nodes + node) * job->inputs;
}

INLINE bool on_path(const state_layout *layout, int row, int node) {
    return (uint32_t)layout->masks[(size_t)row * layout->mask_words + node / 32] >> node % 32 & 1;
}

/* The node that a row is, or NONE for a plain row. */
INLINE int node_at(const state_layout *layout, int row) {
    for (int word = layout->mask_words - 1; word >= 0; word--) {
        uint32_t bits = layout->masks[(size_t)row * layout->mask_words + word];
        if (bits) return 32 * word + 31 - __builtin_clz(bits);
    }
    return NONE;
}

/* An upper bound, which holds even if no two paths share a step. */
static size_t most_steps(const state_layout *layout) {
    size_t steps = layout->rows;
    for (int sequence = 0; sequence < layout->sequences; sequence++) steps += layout->accepted_counts[sequence];
    for (size_t i = 0; i < (size_t)layout->rows * layout->mask_words; i++)
        steps += __builtin_popcount(layout->masks[i]);
    return steps;
}

static int add_step(delta_job *job, int sequence, const float *input, int parent, int row) {
    job->steps[job->step_count] = (delta_step){input, sequence, parent, row, .last_child = NONE, .copy = NONE};
    if (parent != NONE) job->steps[parent].last_child = job->step_count;
    return job->step_count++;
}

/* Add the steps of a tree whose rows start at `first_row` and whose root follows the step `before`. Paths share the
 * steps that they have in common. They may pass through nodes that an earlier call has stored. */
static void plan_tree(delta_job *job, int sequence, int first_row, int before) {
    const state_layout *layout = &job->args.layout;
    int stored = node_at(layout, first_row), step_of[job->args.max_nodes];
    for (int node = 0; node < job->args.max_nodes; node++) step_of[node] = NONE;
    for (int row = first_row; row < layout->row_starts[sequence + 1]; row++) {
        int own = node_at(layout, row), parent = before;
        for (int node = 0; node <= own; node++) {
            if (!on_path(layout, row, node)) continue;
            if (step_of[node] == NONE || job->steps[step_of[node]].parent != parent) {
                const float *input = node < stored ? node_of(job, layout->slots[sequence], node)
                                                   : job->args.x + (size_t)(first_row + node - stored) * job->inputs;
                step_of[node] = add_step(job, sequence, input, parent, node == own ? row : NONE);
            }
            parent = step_of[node];
        }
    }
}

/* A node's last child overwrites that node's copy. Nothing reads the state after a leaf, so other leaves share copy
 * 0. */
static void assign_copies(delta_job *job, int tree_start) {
    int copies = 1;
    for (int index = tree_start; index < job->step_count; index++) {
        delta_step *step = job->steps + index;
        if (step->parent >= tree_start && job->steps[step->parent].last_child == index)
            step->copy = job->steps[step->parent].copy;
        else
            step->copy = step->last_child == NONE ? 0 : copies++;
    }
    job->copies = max_int(job->copies, copies);
}

static void plan_sequence(delta_job *job, int sequence) {
    const state_layout *layout = &job->args.layout;
    const int32_t *accepted = layout->accepted + (size_t)sequence * layout->accepted_width;
    int slot = layout->slots[sequence], row = layout->row_starts[sequence], end = layout->row_starts[sequence + 1];
    int last = NONE;
    for (int i = 0; i < layout->accepted_counts[sequence]; i++)
        last = add_step(job, sequence, node_of(job, slot, accepted[i]), last, NONE);
    for (; row < end && node_at(layout, row) == NONE; row++)
        last = add_step(job, sequence, job->args.x + (size_t)row * job->inputs, last, row);
    job->tree_starts[sequence] = job->step_count;
    if (row < end) plan_tree(job, sequence, row, last);
    assign_copies(job, job->tree_starts[sequence]);
    job->step_starts[sequence + 1] = job->step_count;
}

/* The input of the token that is `age` tokens before a step's own, along the step's path. */
static const float *earlier_input(const delta_job *job, int sequence, int step, int age) {
    for (; age > 0 && step != NONE; age--) step = job->steps[step].parent;
    if (step != NONE) return job->steps[step].input;
    return recent_of(job, job->args.layout.slots[sequence]) + (size_t)(job->args.taps - 2 - age) * job->channels;
}

/* The convolution and SiLU of `count` channels from `first` on, padded with zeros to a multiple of PANEL. */
static void convolve(const delta_job *job, const float *const *window, int first, int count, float *out) {
    for (int i = 0; i < round_up(count, PANEL); i += LANES) {
        vfloat sum = {0};
        for (int tap = 0; tap < job->args.taps && i < count; tap++) {
            const float *weights = job->args.convolution + (size_t)tap * job->channels;
            vfloat inputs = load_up_to(window[tap] + first + i, count - i);
            sum = multiply_add(inputs, load_up_to(weights + first + i, count - i), sum);
        }
        store(out + i, silu(sum));
    }
}

static void scale_to_length(float *x, int count, float length) {
    float factor = length / sqrtf(dot(x, x, count) + 1e-6f);
    for (int i = 0; i < count; i++) x[i] *= factor;
}

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

/* Items are (key head, step). Each also covers the value heads that share its key head. */
static void prepare_steps(const void *context, int begin, int end) {
    const delta_job *job = context;
    const delta_net_args *a = &job->args;
    const int sharing = a->value_heads / a->key_heads, all_keys = a->key_heads * a->key_dim;
    const float *window[a->taps];
    for (int item = begin; item < end; item++) {
        int key_head = item / job->step_count, step = item % job->step_count;
        for (int tap = 0; tap < a->taps; tap++)
            window[tap] = earlier_input(job, job->steps[step].sequence, step, a->taps - 1 - tap);

        float *query = job->queries + (size_t)item * job->key_width, *key = job->keys + (size_t)item * job->key_width;
        convolve(job, window, key_head * a->key_dim, a->key_dim, query);
        convolve(job, window, all_keys + key_head * a->key_dim, a->key_dim, key);
        scale_to_length(query, job->key_width, 1 / sqrtf(a->key_dim));
        scale_to_length(key, job->key_width, 1);

        const float *b = job->steps[step].input + job->inputs - 2 * a->value_heads, *decay_input = b + a->value_heads;
        for (int head = key_head * sharing; head < (key_head + 1) * sharing; head++) {
            size_t at = (size_t)head * job->step_count + step;
            float *value = job->values + at * job->value_width;
            convolve(job, window, 2 * all_keys + head * a->value_dim, a->value_dim, value);
            job->betas[at] = 1 / (1 + expf(-b[head]));
            job->decays[at] = expf(-a->decay_rates[head] * softplus(decay_input[head] + a->decay_bias[head]));
        }
    }
}

INLINE vfloat add_partial_sums(vfloat sums[PARTIAL_SUMS][SPAN], int v) {
    vfloat total = sums[0][v];
    UNROLL for (int part = 1; part < PARTIAL_SUMS; part++) total += sums[part][v];
    return total;
}

typedef struct {
    const float *query, *key; /* [key_width] */
    float *value;             /* [PANEL], which the output replaces */
    float decay, beta;
    int key_width;
} delta_token;

/* One step on one block of [key_width, PANEL]. `to` may be `from`. Meanwhile it prefetches the block `ahead`. */
static __attribute__((noinline)) void advance_block(delta_token t, const float *from, float *to, const float *ahead) {
    vfloat recalled[PARTIAL_SUMS][SPAN] = {0}, read[PARTIAL_SUMS][SPAN] = {0}, update[SPAN];
    for (size_t d = 0; d < (size_t)t.key_width; d += PARTIAL_SUMS)
        UNROLL for (size_t part = 0; part < PARTIAL_SUMS; part++) UNROLL for (int v = 0; v < SPAN; v++) {
            vfloat memory = load(from + (d + part) * PANEL + v * LANES);
            recalled[part][v] = multiply_add(memory, splat(t.key[d + part]), recalled[part][v]);
        }
    UNROLL for (int v = 0; v < SPAN; v++)
        update[v] = (load(t.value + v * LANES) - add_partial_sums(recalled, v) * t.decay) * t.beta;

    for (size_t d = 0; d < (size_t)t.key_width; d += PARTIAL_SUMS)
        UNROLL for (size_t part = 0; part < PARTIAL_SUMS; part++) {
            __builtin_prefetch(ahead + (d + part) * PANEL);
            vfloat key = splat(t.key[d + part]), query = splat(t.query[d + part]);
            UNROLL for (int v = 0; v < SPAN; v++) {
                size_t at = (d + part) * PANEL + v * LANES;
                vfloat memory = multiply_add(key, update[v], load(from + at) * t.decay);
                store(to + at, memory);
                read[part][v] = multiply_add(memory, query, read[part][v]);
            }
        }
    UNROLL for (int v = 0; v < SPAN; v++) store(t.value + v * LANES, add_partial_sums(read, v));
}

INLINE int blocks_in_state(const delta_job *job) { return job->args.value_heads * (job->value_width / PANEL); }

/* All of a sequence's steps on one of its blocks. A head's blocks follow those of the head before it. */
static void recur_block(const delta_job *job, int sequence, int block, float *copies) {
    const delta_net_args *a = &job->args;
    const state_layout *layout = &a->layout;
    const int head_blocks = job->value_width / PANEL, head = block / head_blocks;
    const int key_head = head / (a->value_heads / a->key_heads), first_step = job->step_starts[sequence];
    const size_t block_floats = (size_t)job->key_width * PANEL, slot_floats = block_floats * blocks_in_state(job);

    float *stored = a->memories + layout->slots[sequence] * slot_floats + block * block_floats;
    if (layout->is_new[sequence]) memset(stored, 0, block_floats * sizeof(float));
    for (int index = first_step; index < job->step_starts[sequence + 1]; index++) {
        const delta_step *step = job->steps + index;
        size_t key_at = (size_t)key_head * job->step_count + index, value_at = (size_t)head * job->step_count + index;
        delta_token token = {
            .query = job->queries + key_at * job->key_width,
            .key = job->keys + key_at * job->key_width,
            .value = job->values + value_at * job->value_width + block % head_blocks * PANEL,
            .decay = job->decays[value_at],
            .beta = job->betas[value_at],
            .key_width = job->key_width,
        };
        int source = step->parent == NONE ? NONE : job->steps[step->parent].copy;
        const float *from = source == NONE ? stored : copies + source * block_floats;
        float *to = step->copy == NONE ? stored : copies + step->copy * block_floats;
        advance_block(token, from, to, stored + block_floats);
        if (index + 1 - first_step == layout->checkpoint_steps[sequence]) {
            float *checkpoint = a->memories + layout->checkpoint_slots[sequence] * slot_floats + block * block_floats;
            memcpy(checkpoint, stored, block_floats * sizeof(float));
        }
    }
}

/* A memory that only decays becomes subnormal, and x86 processors are up to a hundred times slower on such numbers.
 * These two make the calling thread treat them as zeros, and undo that. */
#if defined(__x86_64__)
INLINE unsigned flush_subnormals(void) {
    const unsigned flush_to_zero = 0x8000, denormals_are_zero = 0x40, mode = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode | flush_to_zero | denormals_are_zero);
    return mode;
}
INLINE void restore_subnormals(unsigned mode) { __builtin_ia32_ldmxcsr(mode); }
#else
INLINE unsigned flush_subnormals(void) { return 0; }
INLINE void restore_subnormals(unsigned mode) {}
#endif

/* Items are (sequence, block). */
static void recur_blocks(const void *context, int begin, int end) {
    const delta_job *job = context;
    float *copies = allocate((size_t)job->copies * job->key_width * PANEL * sizeof(float));
    if (!copies) {
        *job->failed = true;
        return;
    }
    unsigned mode = flush_subnormals();
    for (int item = begin; item < end; item++)
        recur_block(job, item / blocks_in_state(job), item % blocks_in_state(job), copies);
    restore_subnormals(mode);
    free(copies);
}

/* Items are (value head, step). */
static void norm_and_gate(const void *context, int begin, int end) {
    const delta_job *job = context;
    const delta_net_args *a = &job->args;
    for (int item = begin; item < end; item++) {
        int head = item / job->step_count;
        const delta_step *step = job->steps + item % job->step_count;
        if (step->row == NONE) continue;
        const float *z = step->input + job->channels + head * a->value_dim;
        float *out = a->out + ((size_t)step->row * a->value_heads + head) * a->value_dim;
        rms_norm(out, job->values + (size_t)item * job->value_width, a->norm, a->value_dim, a->eps);
        for (int i = 0, left = a->value_dim; left > 0; i += LANES, left -= LANES)
            store_up_to(out + i, load_up_to(out + i, left) * silu(load_up_to(z + i, left)), left);
    }
}

/* Give a slot the convolution's inputs up to and including a step's. They may come from that very slot, but then from
 * newer places than they go to, which is why the oldest goes first. */
static void store_recent(const delta_job *job, int sequence, int step, int slot) {
    for (int i = 0, kept = job->args.taps - 1; i < kept; i++)
        memcpy(recent_of(job, slot) + (size_t)i * job->channels, earlier_input(job, sequence, step, kept - 1 - i),
               job->channels * sizeof(float));
}

/* Items are sequences. The new nodes come last, because they replace the accepted ones. */
static void store_inputs(const void *context, int begin, int end) {
    const delta_job *job = context;
    const state_layout *layout = &job->args.layout;
    for (int sequence = begin; sequence < end; sequence++) {
        int slot = layout->slots[sequence], first_step = job->step_starts[sequence];
        int checkpoint = layout->checkpoint_steps[sequence];
        if (checkpoint) store_recent(job, sequence, first_step + checkpoint - 1, layout->checkpoint_slots[sequence]);
        if (job->tree_starts[sequence] > first_step) store_recent(job, sequence, job->tree_starts[sequence] - 1, slot);
        for (int row = layout->row_starts[sequence]; row < layout->row_starts[sequence + 1]; row++) {
            int node = node_at(layout, row);
            if (node != NONE)
                memcpy(node_of(job, slot, node), job->args.x + (size_t)row * job->inputs, job->inputs * sizeof(float));
        }
    }
}

static bool run_steps(delta_job *job) {
    const delta_net_args *a = &job->args;
    const state_layout *layout = &a->layout;
    size_t key_items = (size_t)a->key_heads * job->step_count, value_items = (size_t)a->value_heads * job->step_count;
    job->queries = allocate((2 * key_items * job->key_width + value_items * (job->value_width + 2)) * sizeof(float));
    if (!job->queries) return false;
    job->keys = job->queries + key_items * job->key_width;
    job->values = job->keys + key_items * job->key_width;
    job->decays = job->values + value_items * job->value_width;
    job->betas = job->decays + value_items;

    for (int sequence = 0; sequence < layout->sequences; sequence++)
        if (layout->is_new[sequence] && a->taps > 1)
            memset(recent_of(job, layout->slots[sequence]), 0, (size_t)(a->taps - 1) * job->channels * sizeof(float));
    parallel_for(prepare_steps, job, key_items, GRAIN_HEADS);
    parallel_for(recur_blocks, job, layout->sequences * blocks_in_state(job), GRAIN_BLOCKS);
    parallel_for(norm_and_gate, job, value_items, 4 * GRAIN_HEADS);
    parallel_for(store_inputs, job, layout->sequences, 1);
    free(job->queries);
    return !*job->failed;
}

static bool delta_net(const delta_net_args *a) {
    const int sequences = a->layout.sequences, outputs = a->value_heads * a->value_dim;
    const int channels = 2 * a->key_heads * a->key_dim + outputs;
    _Atomic bool failed = false;
    delta_job job = {
        .args = *a,
        .channels = channels,
        .inputs = channels + outputs + 2 * a->value_heads,
        .key_width = round_up(a->key_dim, PANEL),
        .value_width = round_up(a->value_dim, PANEL),
        .steps = allocate(most_steps(&a->layout) * sizeof(delta_step)),
        .step_starts = calloc(sequences + 1, sizeof(int)),
        .tree_starts = calloc(sequences, sizeof(int)),
        .failed = &failed,
    };
    bool done = job.steps && job.step_starts && job.tree_starts;
    if (done) {
        for (int sequence = 0; sequence < sequences; sequence++) plan_sequence(&job, sequence);
        done = run_steps(&job);
    }
    free(job.tree_starts);
    free(job.step_starts);
    free(job.steps);
    return done;
}
