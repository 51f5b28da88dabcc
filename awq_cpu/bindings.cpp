// The module awq._cpu. Tensors arrive as addresses and sizes, which awq.ops has checked.
#include <Python.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "common/threads.h"
#include "dispatch.h"
#include "gemm/layout.h"

namespace awq {
namespace {

constexpr const char* kCapVariable = "AWQ_CPU_ISA";

const InstructionSet* chosen = nullptr;  // guarded by the GIL

void raise_unknown_cap(const char* cap) {
    char names[128] = "";
    for (const InstructionSet& set : built_instruction_sets()) {
        const size_t length = std::strlen(names);
        std::snprintf(names + length, sizeof(names) - length, "%s%s", length ? ", " : "", set.name);
    }
    PyErr_Format(PyExc_ValueError, "%s is '%s', which is not one of %s. Set it to one of them, or unset it.",
                 kCapVariable, cap, names);
}

// Chosen at first use, so that a bad setting doesn't look like a broken install. Null with an exception set.
const InstructionSet* in_use() {
    if (!chosen) {
        const char* cap = std::getenv(kCapVariable);
        chosen = best_instruction_set(cap);
        if (!chosen) raise_unknown_cap(cap);
    }
    return chosen;
}

PyObject* instruction_set(PyObject*, PyObject*) {
    const InstructionSet* set = in_use();
    return set ? PyUnicode_FromString(set->name) : nullptr;
}

PyObject* instruction_sets(PyObject*, PyObject*) {
    const InstructionSet* first = built_instruction_sets().begin();
    const Py_ssize_t count = best_instruction_set(nullptr) - first + 1;
    PyObject* names = PyTuple_New(count);
    for (Py_ssize_t i = 0; names && i < count; ++i) {
        PyObject* name = PyUnicode_FromString(first[i].name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

PyObject* use_instruction_set(PyObject*, PyObject* argument) {
    const char* name = PyUnicode_AsUTF8AndSize(argument, nullptr);
    if (!name) return nullptr;
    const InstructionSet* set = best_instruction_set(name);
    if (!set || std::strcmp(set->name, name) != 0) {
        return PyErr_Format(PyExc_ValueError, "%R is not one of instruction_sets().", argument);
    }
    chosen = set;
    Py_RETURN_NONE;
}

PyObject* is_threaded(PyObject*, PyObject*) { return PyBool_FromLong(attach_openmp() != nullptr); }

PyObject* threading(PyObject*, PyObject*) {
    const char* path = attach_openmp();
    if (!path) return PyUnicode_FromString("one thread, as torch has loaded no GNU, LLVM or Intel OpenMP runtime");
    const char* slash = std::strrchr(path, '/');
    return PyUnicode_FromFormat("torch's OpenMP runtime (%s)", slash ? slash + 1 : path);
}

bool is_valid(const Matmul& m) {
    if (m.tokens < 1 || m.outputs < 1 || m.inputs < 1 || m.group_size < 1) return false;
    const bool grouped = m.group_size == m.inputs || (m.group_size % kChunk == 0 && m.inputs % m.group_size == 0);
    return grouped && m.x && m.weight && m.y && m.dtype >= DType::kFloat32 && m.dtype <= DType::kFloat16;
}

PyObject* w4a16(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
    enum { kX, kWeight, kBias, kY, kTokens, kOutputs, kInputs, kGroupSize, kDType, kThreads, kCount };
    if (count != kCount) return PyErr_Format(PyExc_TypeError, "w4a16 takes %d arguments, not %zd.", kCount, count);
    const auto address = [&](int i) { return PyErr_Occurred() ? nullptr : PyLong_AsVoidPtr(arguments[i]); };
    const auto number = [&](int i) -> int64_t { return PyErr_Occurred() ? 0 : PyLong_AsLongLong(arguments[i]); };
    const Matmul matmul{address(kX),
                        static_cast<const int32_t*>(address(kWeight)),
                        address(kBias),
                        address(kY),
                        number(kTokens),
                        number(kOutputs),
                        number(kInputs),
                        number(kGroupSize),
                        static_cast<DType>(number(kDType))};
    const int threads = static_cast<int>(number(kThreads));
    if (PyErr_Occurred()) return nullptr;
    if (!is_valid(matmul) || threads < 1) {
        return PyErr_Format(PyExc_ValueError, "w4a16 got a null address, or a size or dtype that it doesn't take.");
    }
    const InstructionSet* set = in_use();
    if (!set) return nullptr;

    PyThreadState* state = PyEval_SaveThread();
    const Status status = set->kernels->w4a16(matmul, threads);
    PyEval_RestoreThread(state);
    if (status == Status::kOutOfMemory) {
        return PyErr_Format(PyExc_MemoryError, "The CPU kernel is out of working memory. Free some and try again.");
    }
    Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"w4a16", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(w4a16)), METH_FASTCALL,
     "w4a16(x, weight, bias, y, tokens, outputs, inputs, group_size, dtype, threads): y = x @ weight.T + bias."},
    {"instruction_set", instruction_set, METH_NOARGS, "The name of the instruction set in use."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "The instruction sets that this CPU can run, slowest first."},
    {"use_instruction_set", use_instruction_set, METH_O, "Switch to one of instruction_sets(), for tests."},
    {"is_threaded", is_threaded, METH_NOARGS, "Attach to torch's OpenMP runtime, and say whether that worked."},
    {"threading", threading, METH_NOARGS, "What runs the threads, in words."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "awq._cpu", "The CPU kernels.", -1, methods, nullptr, nullptr, nullptr, nullptr,
};

}  // namespace
}  // namespace awq

PyMODINIT_FUNC PyInit__cpu() { return PyModule_Create(&awq::definition); }
