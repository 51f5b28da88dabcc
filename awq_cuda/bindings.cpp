// The Python module. Pointers and streams arrive as integers; the callers have checked what they point to.
#include <Python.h>

#include <array>

#include "gemm/w4a16.h"

namespace awq {
namespace {

// Reads between `required` and N integers. The rest stay as they are.
template <size_t N>
bool read_integers(PyObject* const* arguments, Py_ssize_t count, Py_ssize_t required, std::array<int64_t, N>& values) {
  if (count < required || count > Py_ssize_t(N)) {
    PyErr_Format(PyExc_TypeError, "expected %zd to %zu integers, got %zd", required, N, count);
    return false;
  }
  for (Py_ssize_t i = 0; i < count; ++i) values[i] = PyLong_AsLongLong(arguments[i]);
  return !PyErr_Occurred();
}

PyObject* w4a16_linear(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  std::array<int64_t, 15> values = {};
  if (!read_integers(arguments, count, 11, values)) return nullptr;
  const auto [x, weight, bias, y, stream, tokens, outputs, inputs, group, bfloat16, index, kernel, splits, stages, blocks] = values;
  const gemm::Problem problem = {(void*)x, (void*)weight, (void*)bias, (void*)y, int(tokens), int(outputs), int(inputs), int(group), bfloat16 != 0};
  const DeviceScope scope{int(index)};
  cudaError_t error = scope.status();
  if (error == cudaSuccess) {
    const gemm::Plan plan = splits ? gemm::Plan{kernel < 100 ? &gemm::mma_kernels()[kernel] : &gemm::wgmma_kernels()[kernel - 100], int(splits), int(stages), int(blocks)} : gemm::choose_plan(problem, scope.device());
    error = plan.kernel->launch(problem, plan, scope.device(), (cudaStream_t)stream);
  }
  if (error == cudaSuccess) Py_RETURN_NONE;
  return PyUnicode_FromString(cudaGetErrorString(error));
}

PyObject* info(PyObject*, PyObject*) {
  PyObject* list = PyList_New(0);
  int i = 0;
  for (auto& k : gemm::mma_kernels()) PyList_Append(list, Py_BuildValue("iiiiii", i++, k.rows, k.tokens, k.stage_bytes(128), k.sum_bytes, k.threads));
  i = 100;
  for (auto& k : gemm::wgmma_kernels()) PyList_Append(list, Py_BuildValue("iiiiii", i++, k.rows, k.tokens, k.stage_bytes(128), k.sum_bytes, k.threads));
  const DeviceScope scope(0);
  if (scope.status()) return Py_BuildValue("Ns", list, cudaGetErrorString(scope.status()));
  const int* c = scope.device().cluster_capacity;
  return Py_BuildValue("N(iiiiiiiii)", list, scope.device().has_wgmma, c[1], c[2], c[3], c[4], c[5], c[6], c[7], c[8]);
}

PyMethodDef methods[] = {
    {"w4a16_linear", reinterpret_cast<PyCFunction>(w4a16_linear), METH_FASTCALL, nullptr},
    {"info", info, METH_NOARGS, nullptr},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_cuda", "awq's CUDA kernels.", -1, methods};

}  // namespace
}  // namespace awq

PyMODINIT_FUNC PyInit__cuda() { return PyModule_Create(&awq::module); }
