// The module awq._cpu. Tensors arrive as addresses and sizes, which awq.ops has checked.
#include <Python.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "common/threads.h"
#include "dispatch.h"
#include "launches.h"
#include "struct_layouts.h"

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

PyObject* run(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "run takes 2 arguments, not %zd.", count);
    char* launches;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(arguments[0], &launches, &size) < 0) return nullptr;
    const int threads = static_cast<int>(PyLong_AsLong(arguments[1]));
    const InstructionSet* set = PyErr_Occurred() ? nullptr : in_use();
    if (!set) return nullptr;

    PyThreadState* state = PyEval_SaveThread();
    const Status status = run_launches(*set->kernels, launches, static_cast<size_t>(size), threads);
    PyEval_RestoreThread(state);
    if (status == Status::kOutOfMemory) {
        return PyErr_Format(PyExc_MemoryError, "The CPU kernel is out of working memory. Free some and try again.");
    }
    if (status == Status::kInvalid) {
        return PyErr_Format(PyExc_ValueError, "A kernel got a null address, or a size or dtype that it doesn't take.");
    }
    Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(run)), METH_FASTCALL,
     "run(launches, threads): runs the kernels that the bytes describe, in order, without the GIL."},
    {"instruction_set", instruction_set, METH_NOARGS, "The name of the instruction set in use."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "The instruction sets that this CPU can run, slowest first."},
    {"use_instruction_set", use_instruction_set, METH_O, "Switch to one of instruction_sets(), for tests."},
    {"is_threaded", is_threaded, METH_NOARGS, "Attach to torch's OpenMP runtime, and say whether that worked."},
    {"threading", threading, METH_NOARGS, "What runs the threads, in words."},
    {"struct_layouts", struct_layouts, METH_NOARGS, "The name, size and fields of each struct in a launch."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "awq._cpu", "The CPU kernels.", -1, methods, nullptr, nullptr, nullptr, nullptr,
};

}  // namespace
}  // namespace awq

PyMODINIT_FUNC PyInit__cpu() { return PyModule_Create(&awq::definition); }
