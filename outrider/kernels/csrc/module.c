/* The Python module. It uses the stable ABI and takes tensors as addresses, so one build serves every
 * Python and torch version. It checks no shapes: cpu.py, its only caller, does. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <string.h>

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

/* Define a function that parses an instruction set and then `a`, and runs `op` without the GIL. */
#define OPERATION(op, format, ...)                                                             \
    static PyObject *py_##op(PyObject *module, PyObject *args) {                               \
        const instruction_set *set;                                                            \
        op##_args a;                                                                           \
        if (!PyArg_ParseTuple(args, "O&" format ":" #op, set_at, &set, __VA_ARGS__)) return 0; \
        PyThreadState *thread = PyEval_SaveThread();                                           \
        bool done = set->op(&a);                                                               \
        PyEval_RestoreThread(thread);                                                          \
        return done ? Py_NewRef(Py_None) : PyErr_NoMemory();                                   \
    }

OPERATION(pack, "O&O&iiiiO&O&", AT(source), AT(packed), &a.source_format, &a.format, &a.panels, &a.groups, AT(probe),
          AT(correction))

OPERATION(linear, "(O&O&O&O&iiip)O&iO&fO&O&", AT(weights), AT(bias), AT(probe), AT(correction), &a.format, &a.inputs,
          &a.outputs, &a.gated, AT(x), &a.rows, AT(norm), &a.eps, AT(residual), AT(out))

OPERATION(attention, "(O&O&iiiiiiO&O&O&f)(iiiiO&O&O&O&O&O&)O&O&", AT(keys), AT(values), &a.pages, &a.heads,
          &a.kv_heads, &a.head_dim, &a.window, &a.sinks, AT(rotary), AT(q_norm), AT(k_norm), &a.eps, &a.rows,
          &a.sequences, &a.mask_words, &a.table_width, AT(positions), AT(slots), AT(contexts), AT(masks),
          AT(row_starts), AT(page_tables), AT(qkv), AT(out))

OPERATION(draw, "O&iiiiO&O&O&", AT(logits), &a.rows, &a.vocab, &a.stride, &a.count, AT(rules),
          AT(tokens), AT(confidences))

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
