/* The Python module. It uses the stable ABI and takes tensors as addresses, so one build serves every
 * Python and torch version. It checks no shapes: cpu.py, its only caller, does. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <string.h>

#include "layers.h"
#include "ops.h"
#include "pool.h"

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
#define LAYOUT "(iiiiO&O&O&O&O&O&)"
#define LAYOUT_FIELDS(l)                                                                                        \
    &l.rows, &l.sequences, &l.mask_words, &l.table_width, address, &l.positions, address, &l.slots, address, \
        &l.contexts, address, &l.masks, address, &l.row_starts, address, &l.page_tables

/* Return from a function with the outcome of `call`, which runs without the GIL. */
#define FINISH(call)                             \
    PyThreadState *thread = PyEval_SaveThread(); \
    bool done = call;                            \
    PyEval_RestoreThread(thread);                \
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory()

/* What never changes about a matrix or an attention layer is parsed once, and kept by Python as bytes. */
static PyObject *py_describe_linear(PyObject *module, PyObject *args) {
    linear_args a = {0};
    if (!PyArg_ParseTuple(args, "O&O&O&O&iiipO&f", AT(weights), AT(bias), AT(direction), AT(correction), &a.format,
                          &a.inputs, &a.outputs, &a.gated, AT(norm), &a.eps))
        return NULL;
    return PyBytes_FromStringAndSize((char *)&a, sizeof a);
}

static PyObject *py_describe_attention(PyObject *module, PyObject *args) {
    attention_args a = {0};
    if (!PyArg_ParseTuple(args, "O&O&iiiiiiO&O&O&f", AT(keys), AT(values), &a.pages, &a.heads, &a.kv_heads, &a.head_dim,
                          &a.window, &a.sinks, AT(rotary), AT(q_norm), AT(k_norm), &a.eps))
        return NULL;
    return PyBytes_FromStringAndSize((char *)&a, sizeof a);
}

static int described(PyObject *bytes, void *into, Py_ssize_t size) {
    if (PyBytes_Size(bytes) != size) {
        PyErr_SetString(PyExc_ValueError, "not a description of this kind of operation");
        return 0;
    }
    memcpy(into, PyBytes_AsString(bytes), size);
    return 1;
}

static int linear_at(PyObject *bytes, void *into) { return described(bytes, into, sizeof(linear_args)); }
static int attention_at(PyObject *bytes, void *into) { return described(bytes, into, sizeof(attention_args)); }

static PyObject *py_pack(PyObject *module, PyObject *args) {
    const instruction_set *set;
    pack_args a;
    if (!PyArg_ParseTuple(args, "O&O&O&iiiipO&O&", set_at, &set, AT(source), AT(packed), &a.source_format, &a.format,
                          &a.panels, &a.groups, &a.gated, AT(direction), AT(correction)))
        return NULL;
    FINISH(set->pack(&a));
}

static PyObject *py_linear(PyObject *module, PyObject *args) {
    const instruction_set *set;
    linear_args a;
    if (!PyArg_ParseTuple(args, "O&O&O&iO&O&", set_at, &set, linear_at, &a, AT(x), &a.rows, AT(residual), AT(out)))
        return NULL;
    FINISH(set->linear(&a));
}

static PyObject *py_attention(PyObject *module, PyObject *args) {
    const instruction_set *set;
    attention_args a;
    if (!PyArg_ParseTuple(args, "O&O&" LAYOUT "O&O&", set_at, &set, attention_at, &a, LAYOUT_FIELDS(a.layout), AT(qkv),
                          AT(out)))
        return NULL;
    FINISH(set->attention(&a));
}

static PyObject *py_draw(PyObject *module, PyObject *args) {
    const instruction_set *set;
    draw_args a;
    if (!PyArg_ParseTuple(args, "O&O&iiiiO&O&O&", set_at, &set, AT(logits), &a.rows, &a.vocab, &a.stride, &a.count,
                          AT(rules), AT(tokens), AT(confidences)))
        return NULL;
    FINISH(set->draw(&a));
}

static PyObject *py_layers(PyObject *module, PyObject *args) {
    const instruction_set *set;
    const layer *layers;
    int count;
    row_layout layout;
    float *x;
    if (!PyArg_ParseTuple(args, "O&O&i" LAYOUT "O&", set_at, &set, address, &layers, &count, LAYOUT_FIELDS(layout),
                          address, &x))
        return NULL;
    FINISH(run_layers(set, layers, count, &layout, x));
}

static PyObject *py_move(PyObject *module, PyObject *args) {
    const attention_args *layers;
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
    {"linear", py_linear, METH_VARARGS, NULL},
    {"attention", py_attention, METH_VARARGS, NULL},
    {"draw", py_draw, METH_VARARGS, NULL},
    {"describe_linear", py_describe_linear, METH_VARARGS, NULL},
    {"describe_attention", py_describe_attention, METH_VARARGS, NULL},
    {"layers", py_layers, METH_VARARGS, NULL},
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
