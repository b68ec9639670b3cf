/* The operations of the CPU back end and their arguments. kernels/reference/ says what each one means.
 *
 * Every output element is reduced in one fixed order, by one thread, whatever else is in the call. That is why a row's
 * result has the same bits alone and in any batch.
 *
 * The arguments of a layer's operations have two parts. Python describes the first part once, when it loads the model,
 * and program.c fills in the part marked "for each call". */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { FLOAT32, FLOAT16, BFLOAT16, INT8 };

#define PANEL 16 /* output columns that are stored, and streamed, together */
#define GROUP 64 /* inputs that share an int8 scale; inputs are padded to a multiple of it */
#define PAGE 16  /* tokens in a KV page */

static inline int ceil_div(int a, int b) { return (a + b - 1) / b; }
static inline int round_up(int a, int b) { return ceil_div(a, b) * b; }
static inline int min_int(int a, int b) { return a < b ? a : b; }
static inline int max_int(int a, int b) { return a > b ? a : b; }

/* A packed matrix is [panel][group], and one group of one panel is:
 *   FLOAT32, FLOAT16  [GROUP][PANEL]
 *   BFLOAT16          [GROUP][PANEL / 2] words, holding column c low and column c + 8 high
 *   INT8              one such bfloat16 row of scales, then [GROUP / 2][PANEL][2] */
static inline size_t group_bytes(int format) {
    if (format == INT8) return PANEL * 2 + PANEL * GROUP;
    return PANEL * GROUP * (format == FLOAT32 ? 4 : 2);
}

typedef struct {
    const char *source; /* [panels * PANEL, groups * GROUP]; if gated, the gate rows and then the up rows */
    char *packed;
    int source_format, format, panels, groups, gated;
    const float *direction; /* INT8 only: a unit vector, [groups * GROUP] */
    float *correction;      /* INT8 only: [panels * PANEL] zeros, which receive (exact - quantised) * direction */
} pack_args;

/* The fields of a Gating. */
typedef struct {
    float slope, cubic, limit, offset;
} gating;

typedef struct {
    const char *weights;
    const float *bias;                   /* [panels * PANEL], or NULL */
    const float *direction, *correction; /* as in pack_args */
    int format, inputs, outputs;
    const float *norm; /* [inputs], or NULL */
    float eps, scale;
    int gated; /* each panel is 8 gate columns and their 8 up columns */
    gating gating;
    /* For each call: */
    int rows;
    const float *x;        /* [rows, inputs] */
    const float *residual; /* [rows, outputs], or NULL */
    float *out;            /* [rows, outputs] */
} linear_args;

/* The fields of a RowLayout. */
typedef struct {
    int rows, sequences, mask_words, table_width;
    const int32_t *positions, *slots, *contexts, *masks, *row_starts, *page_tables;
} row_layout;

typedef struct {
    uint16_t *keys;   /* float16 [kv_heads, pages, head_dim, PAGE] */
    uint16_t *values; /* float16 [kv_heads, pages, PAGE, head_dim rounded up to PANEL] */
    int pages, heads, kv_heads, head_dim;
    int shares_cache;                      /* another layer stores the keys and values, and `qkv` has only queries */
    int window, sinks;                     /* a window of 0 is none */
    const float *rotary;                   /* [positions, 2, pairs], or NULL */
    int pairs, pair_distance;              /* pair i is dimensions i and i + pair_distance */
    const float *q_norm, *k_norm, *v_norm; /* [head_dim], or NULL */
    const float *sink_logits;              /* [heads], or NULL */
    float eps, scale;
    /* For each call: */
    row_layout layout;
    float *qkv; /* [rows, heads + 2 * kv_heads, head_dim]; overwritten */
    float *out; /* [rows, heads, head_dim] */
} attention_args;

static inline int value_width(const attention_args *a) { return round_up(a->head_dim, PANEL); }
static inline uint16_t *key_page(const attention_args *a, int kv_head, int page) {
    return a->keys + ((size_t)kv_head * a->pages + page) * a->head_dim * PAGE;
}
static inline uint16_t *value_page(const attention_args *a, int kv_head, int page) {
    return a->values + ((size_t)kv_head * a->pages + page) * value_width(a) * PAGE;
}

typedef struct operation operation;

typedef struct {
    const operation *gate_up, *down; /* [experts] linear operations, which have one shape and format in each list */
    int experts, top_k, renormalize;
    const float *scales; /* [experts] */
    int32_t *counter;    /* grows by the number of experts that a call uses */
    /* For each call: */
    int rows;
    const float *x;        /* [rows, width] */
    const float *scores;   /* [rows, experts] */
    const float *residual; /* [rows, width], or NULL */
    float *out;            /* [rows, width] */
} experts_args;

/* The fields of a StateLayout. */
typedef struct {
    int rows, sequences, mask_words, accepted_width;
    const int32_t *masks, *row_starts, *slots, *is_new, *accepted, *accepted_counts;
    const int32_t *checkpoint_slots, *checkpoint_steps;
} state_layout;

typedef struct {
    /* A head's memory is stored in blocks of PANEL value columns. Both of its dimensions are rounded up to PANEL. */
    float *memories; /* [slots, value_heads, blocks, key_dim, PANEL] */
    float *recent;   /* [slots, taps - 1, channels]: the convolution's latest inputs, the oldest first */
    float *nodes;    /* [slots, max_nodes, inputs]: the rows of the slot's latest tree */
    int key_heads, value_heads, key_dim, value_dim, taps, max_nodes;
    const float *convolution;              /* [taps, channels], the newest input's tap last */
    const float *decay_rates, *decay_bias; /* [value_heads] */
    const float *norm;                     /* [value_dim] */
    float eps;
    /* For each call: */
    state_layout layout;
    const float *x; /* [rows, inputs]: the channels (q, k and v), then z, b and a */
    float *out;     /* [rows, value_heads, value_dim] */
} delta_net_args;

typedef struct {
    int width;
    const float *norm; /* [width] */
    float eps, scale;
    /* For each call: */
    int rows;
    const float *x, *residual; /* [rows, width]; the residual may be NULL */
    float *out;                /* [rows, width] */
} add_norm_args;

typedef struct {
    int width, gate_width; /* the gate has the same width, or one column */
    int has_gating;        /* otherwise the gate goes through a plain sigmoid */
    gating gating;
    /* For each call: */
    int rows;
    const float *x, *residual; /* [rows, width]; the residual may be NULL */
    const float *gate;         /* [rows, gate_width] */
    float *out;                /* [rows, width] */
} gate_args;

/* A copy of `width` of the input's columns. */
typedef struct {
    int inputs, start, width;
} columns_args;

typedef enum { LINEAR, ATTENTION, EXPERTS, DELTA_NET, ADD_NORM, GATE, COLUMNS } operation_kind;

struct operation {
    operation_kind kind;
    union {
        linear_args linear;
        attention_args attention;
        experts_args experts;
        delta_net_args delta_net;
        add_norm_args add_norm;
        gate_args gate;
        columns_args columns;
    };
};

typedef struct {
    float temperature, top_p;
    int32_t top_k;
    uint32_t key_low, key_high;
    float min_p;
} draw_rule;

typedef struct {
    const float *logits; /* `rows` rows of `vocab`, `stride` apart */
    int rows, vocab, stride, count;
    const draw_rule *rules;
    int32_t *tokens; /* [rows, count]: the draw, then its runners-up */
    float *confidences;
} draw_args;

/* Each returns false if it ran out of memory. */
typedef struct {
    const char *name;
    bool (*pack)(const pack_args *);
    bool (*linear)(const linear_args *);
    bool (*attention)(const attention_args *);
    bool (*experts)(const experts_args *);
    bool (*delta_net)(const delta_net_args *);
    bool (*add_norm)(const add_norm_args *);
    bool (*gate)(const gate_args *);
    bool (*draw)(const draw_args *);
} instruction_set;

extern const instruction_set portable_ops;
#if defined(__x86_64__)
extern const instruction_set avx2_ops, avx512_ops;
#endif
