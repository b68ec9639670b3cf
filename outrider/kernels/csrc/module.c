/* The Python module. It uses the stable ABI and takes tensors as addresses, so one build serves every
 * Python and torch version. It checks no shapes: kernels/cpu/, its only caller, does. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <string.h>

#include "move.h"
#include "ops.h"
#include "pool.h"
#include "program.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

static const instruction_set *sets[3]; /* those that this processor runs, best first */
static int set_count;

static int address(PyObject *number, void *pointer) {
    void *value = PyLong_AsVoidPtr(number);
    memcpy(pointer, &value, sizeof value);
    return value || !PyErr_Occurred();
}

static int set_at(PyObject *number, void *set) {
    long index = PyLong_AsLong(number);
    if (index < 0 || index >= set_count) {
        PyErr_SetString(PyExc_ValueError, "no such instruction set");
        return 0;
    }
    *(const instruction_set **)set = sets[index];
    return 1;
}

#define AT(field) address, &a.field

/* Return from a function with the outcome of `call`, which runs without the GIL. */
#define FINISH(call)                             \
    PyThreadState *thread = PyEval_SaveThread(); \
    bool done = call;                            \
    PyEval_RestoreThread(thread);                \
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory()

/* The fields that Python gives for each kind of operation, by keyword. */
typedef enum { INT_FIELD, FLOAT_FIELD, GATING_FIELD, ADDRESS_FIELD } field_type;

typedef struct {
    const char *name;
    size_t offset;
    field_type type;
} field;

#define TYPE_OF(value) _Generic(value, int: INT_FIELD, float: FLOAT_FIELD, gating: GATING_FIELD, default: ADDRESS_FIELD)
#define FIELD(kind, name) {#name, offsetof(operation, kind.name), TYPE_OF(((operation *)0)->kind.name)}

static const struct {
    const char *name;
    field fields[20]; /* up to the first that has no name */
} kinds[] = {
#define F(name) FIELD(linear, name)
    [LINEAR] = {"linear",
                {F(weights), F(bias), F(direction), F(correction), F(format), F(inputs), F(outputs), F(norm), F(eps),
                 F(scale), F(gated), F(gating)}},
#undef F
#define F(name) FIELD(attention, name)
    [ATTENTION] = {"attention",
                   {F(keys), F(values), F(pages), F(heads), F(kv_heads), F(head_dim), F(shares_cache), F(window),
                    F(sinks), F(rotary), F(pairs), F(pair_distance), F(q_norm), F(k_norm), F(v_norm), F(sink_logits),
                    F(eps), F(scale)}},
#undef F
#define F(name) FIELD(experts, name)
    [EXPERTS] = {"experts", {F(gate_up), F(down), F(experts), F(top_k), F(renormalize), F(scales), F(counter)}},
#undef F
#define F(name) FIELD(delta_net, name)
    [DELTA_NET] = {"delta_net",
                   {F(memories), F(recent), F(nodes), F(key_heads), F(value_heads), F(key_dim), F(value_dim), F(taps),
                    F(max_nodes), F(convolution), F(decay_rates), F(decay_bias), F(norm), F(eps)}},
#undef F
    [ADD_NORM] = {"add_norm",
                  {FIELD(add_norm, width), FIELD(add_norm, norm), FIELD(add_norm, eps), FIELD(add_norm, scale)}},
    [GATE] = {"gate", {FIELD(gate, width), FIELD(gate, gate_width), FIELD(gate, has_gating), FIELD(gate, gating)}},
    [COLUMNS] = {"columns", {FIELD(columns, inputs), FIELD(columns, start), FIELD(columns, width)}},
};

static int parse_field(PyObject *value, field_type type, void *into) {
    gating *g = into;
    switch (type) {
        case INT_FIELD: return PyArg_Parse(value, "i", into);
        case FLOAT_FIELD: return PyArg_Parse(value, "f", into);
        case GATING_FIELD: return PyArg_Parse(value, "(ffff)", &g->slope, &g->cubic, &g->limit, &g->offset);
        default: return address(value, into);
    }
}

/* What never changes about an operation is parsed once, and Python keeps it as bytes. */
static PyObject *py_describe(PyObject *module, PyObject *args, PyObject *keywords) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    size_t kind = 0, kind_count = sizeof kinds / sizeof *kinds;
    while (kind < kind_count && strcmp(kinds[kind].name, name) != 0) kind++;
    if (kind == kind_count) return PyErr_Format(PyExc_ValueError, "no operation is called %s", name);

    operation op;
    memset(&op, 0, sizeof op);
    op.kind = kind;
    Py_ssize_t parsed = 0;
    for (const field *f = kinds[kind].fields; f->name; f++, parsed++) {
        PyObject *value = keywords ? PyDict_GetItemString(keywords, f->name) : NULL;
        if (!value) return PyErr_Format(PyExc_TypeError, "%s needs the field %s", name, f->name);
        if (!parse_field(value, f->type, (char *)&op + f->offset)) return NULL;
    }
    if (parsed != PyDict_Size(keywords)) return PyErr_Format(PyExc_TypeError, "%s was given an unknown field", name);
    return PyBytes_FromStringAndSize((char *)&op, sizeof op);
}

static int operation_at(PyObject *bytes, void *op) {
    if (PyBytes_Size(bytes) != sizeof(operation)) {
        PyErr_SetString(PyExc_ValueError, "not the description of an operation");
        return 0;
    }
    memcpy(op, PyBytes_AsString(bytes), sizeof(operation));
    return 1;
}

/* From the `addresses` of a RowLayout or of a StateLayout, which differ in length. None leaves it as it is. */
static int layout_at(PyObject *addresses, void *layout) {
    if (addresses == Py_None) return 1;
    if (PyTuple_Size(addresses) == 10) {
        row_layout a;
        if (!PyArg_ParseTuple(addresses, "iiiiO&O&O&O&O&O&", &a.rows, &a.sequences, &a.mask_words, &a.table_width,
                              AT(positions), AT(slots), AT(contexts), AT(masks), AT(row_starts), AT(page_tables)))
            return 0;
        ((batch_layout *)layout)->rows = a;
    } else {
        state_layout a;
        if (!PyArg_ParseTuple(addresses, "iiiiO&O&O&O&O&O&O&O&", &a.rows, &a.sequences, &a.mask_words,
                              &a.accepted_width, AT(masks), AT(row_starts), AT(slots), AT(is_new), AT(accepted),
                              AT(accepted_counts), AT(checkpoint_slots), AT(checkpoint_steps)))
            return 0;
        ((batch_layout *)layout)->states = a;
    }
    return 1;
}

static PyObject *py_pack(PyObject *module, PyObject *args) {
    const instruction_set *set;
    pack_args a;
    if (!PyArg_ParseTuple(args, "O&O&O&iiiipO&O&", set_at, &set, AT(source), AT(packed), &a.source_format, &a.format,
                          &a.panels, &a.groups, &a.gated, AT(direction), AT(correction)))
        return NULL;
    FINISH(set->pack(&a));
}

static PyObject *py_run_operation(PyObject *module, PyObject *args) {
    const instruction_set *set;
    operation op;
    int rows;
    batch_layout layout;
    operands a = {.layout = &layout};
    if (!PyArg_ParseTuple(args, "O&O&iO&O&O&O&O&", set_at, &set, operation_at, &op, &rows, AT(x), AT(second),
                          AT(residual), layout_at, &layout, AT(out)))
        return NULL;
    FINISH(run_operation(set, &op, rows, a));
}

static PyObject *py_run_program(PyObject *module, PyObject *args) {
    const instruction_set *set;
    program a;
    int rows;
    PyObject *layout_list;
    Py_ssize_t buffer_floats;
    if (!PyArg_ParseTuple(args, "O&iO&O&iO!O&n", set_at, &set, &a.count, AT(operations), AT(instructions), &rows,
                          &PyList_Type, &layout_list, AT(buffers), &buffer_floats))
        return NULL;
    batch_layout layouts[PyList_Size(layout_list) + 1];
    for (Py_ssize_t i = 0; i < PyList_Size(layout_list); i++)
        if (!layout_at(PyList_GetItem(layout_list, i), layouts + i)) return NULL;
    a.layouts = layouts;
    a.buffer_floats = buffer_floats;
    FINISH(run_program(set, &a, rows));
}

static PyObject *py_draw(PyObject *module, PyObject *args) {
    const instruction_set *set;
    draw_args a;
    if (!PyArg_ParseTuple(args, "O&O&iiiiO&O&O&", set_at, &set, AT(logits), &a.rows, &a.vocab, &a.stride, &a.count,
                          AT(rules), AT(tokens), AT(confidences)))
        return NULL;
    FINISH(set->draw(&a));
}

static PyObject *py_move(PyObject *module, PyObject *args) {
    const operation *layers;
    const int64_t *sources, *destinations;
    int count, slots;
    if (!PyArg_ParseTuple(args, "O&iO&O&i", address, &layers, &count, address, &sources, address, &destinations,
                          &slots))
        return NULL;
    FINISH(move_slots(layers, count, sources, destinations, slots));
}

static PyObject *py_instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyTuple_New(set_count);
    for (int i = 0; names && i < set_count; i++) {
        PyObject *name = PyUnicode_FromString(sets[i]->name);
        if (!name || PyTuple_SetItem(names, i, name)) Py_CLEAR(names);
    }
    return names;
}

static PyObject *py_grow_pool(PyObject *module, PyObject *args) {
    int threads;
    return PyArg_ParseTuple(args, "i", &threads) ? PyLong_FromLong(pool_grow(threads)) : NULL;
}

static PyMethodDef methods[] = {
    {"pack", py_pack, METH_VARARGS, NULL},
    {"describe", (PyCFunction)(void (*)(void))py_describe, METH_VARARGS | METH_KEYWORDS, NULL},
    {"run_operation", py_run_operation, METH_VARARGS, NULL},
    {"run_program", py_run_program, METH_VARARGS, NULL},
    {"draw", py_draw, METH_VARARGS, NULL},
    {"move", py_move, METH_VARARGS, NULL},
    {"instruction_sets", py_instruction_sets, METH_NOARGS, NULL},
    {"grow_pool", py_grow_pool, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    set_count = 0;
#if defined(__x86_64__)
    unsigned eax, ebx, ecx, edx;
    bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni"))
        sets[set_count++] = &avx512_ops;
    if (avx2) sets[set_count++] = &avx2_ops;
#endif
    sets[set_count++] = &portable_ops;
    return PyModule_Create(&definition);
}
