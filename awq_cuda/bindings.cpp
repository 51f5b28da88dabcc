// The Python module. Pointers and streams arrive as integers, and the caller answers for what they point to.
#include <Python.h>

#include <array>

#include "gemm/w4a16.h"

namespace awq {
namespace {

template <size_t kCount>
bool read_integers(PyObject* const* arguments, Py_ssize_t count, std::array<int64_t, kCount>& values) {
  if (count != Py_ssize_t(kCount)) {
    PyErr_Format(PyExc_TypeError, "expected %zu integers, got %zd", kCount, count);
    return false;
  }
  for (size_t i = 0; i < kCount; ++i) values[i] = PyLong_AsLongLong(arguments[i]);
  return !PyErr_Occurred();
}

PyObject* raise(cudaError_t error) {
  cudaGetLastError();  // or a later call would report it again
  return PyErr_Format(PyExc_RuntimeError, "%s (%s)", cudaGetErrorString(error), cudaGetErrorName(error));
}

// Fills in all but the pointers, from (tokens, outputs, inputs, group, bfloat16).
bool read_shape(const int64_t* values, gemm::Problem& problem) {
  const int64_t tokens = values[0], outputs = values[1], inputs = values[2], group = values[3];
  const auto allowed = [](int64_t features) {
    return features > 0 && features <= gemm::kMaxFeatures && features % 8 == 0;
  };
  if (!allowed(outputs) || !allowed(inputs) || (group != 32 && group != 64 && group != 128) || tokens < 1 ||
      tokens > gemm::kMaxTokens) {
    PyErr_Format(PyExc_ValueError, "the kernels take up to %d tokens and %d features, not %lld tokens of %lld x %lld",
                 gemm::kMaxTokens, gemm::kMaxFeatures, (long long)tokens, (long long)outputs, (long long)inputs);
    return false;
  }
  problem.tokens = int(tokens), problem.outputs = int(outputs), problem.inputs = int(inputs);
  problem.group = int(group), problem.bfloat16 = values[4] != 0;
  return true;
}

cudaError_t launch_w4a16(const gemm::Problem& problem, int device, int64_t plan_index, cudaStream_t stream) {
  const DeviceScope scope(device);
  if (scope.status() != cudaSuccess) return scope.status();
  const auto launch = [&](const gemm::Plan& plan) {
    return plan.kernel->launch(problem, plan, scope.device(), stream);
  };
  if (plan_index < 0) return launch(gemm::choose_plan(problem, scope.device()));
  const std::vector<gemm::Plan> plans = gemm::all_plans(problem, scope.device());
  return plan_index < int64_t(plans.size()) ? launch(plans[plan_index]) : cudaErrorInvalidValue;
}

PyObject* w4a16(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  enum { kX, kWeight, kBias, kY, kStream, kShape, kDevice = kShape + 5, kPlan, kCount };
  std::array<int64_t, kCount> values;
  if (!read_integers(arguments, count, values)) return nullptr;
  const auto pointer = [&](int index) { return reinterpret_cast<void*>(values[index]); };
  gemm::Problem problem = {pointer(kX), pointer(kWeight), pointer(kBias), pointer(kY)};
  if (!read_shape(&values[kShape], problem)) return nullptr;

  cudaError_t error;
  // A launch blocks while the stream's queue is full.
  Py_BEGIN_ALLOW_THREADS
  error = launch_w4a16(problem, int(values[kDevice]), values[kPlan], static_cast<cudaStream_t>(pointer(kStream)));
  Py_END_ALLOW_THREADS
  if (error != cudaSuccess) return raise(error);
  Py_RETURN_NONE;
}

PyObject* w4a16_plans(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  enum { kShape, kDevice = kShape + 5, kCount };
  std::array<int64_t, kCount> values;
  gemm::Problem problem = {};
  if (!read_integers(arguments, count, values) || !read_shape(&values[kShape], problem)) return nullptr;
  const DeviceScope scope{int(values[kDevice])};
  if (scope.status() != cudaSuccess) return raise(scope.status());

  const std::vector<gemm::Plan> plans = gemm::all_plans(problem, scope.device());
  PyObject* names = PyTuple_New(Py_ssize_t(plans.size()));
  for (size_t i = 0; names && i < plans.size(); ++i) {
    const gemm::Plan& plan = plans[i];
    PyObject* name = PyUnicode_FromFormat("%s %dx%d, %d clusters of %d, %d stages%s", plan.kernel->family,
                                          plan.kernel->rows, plan.kernel->tokens, plan.clusters, plan.splits,
                                          plan.stages, plan.staged_output ? ", staged output" : "");
    if (!name || PyTuple_SetItem(names, Py_ssize_t(i), name) != 0) Py_CLEAR(names);
  }
  return names;
}

PyObject* device_code(PyObject*, PyObject* argument) {
  const long index = PyLong_AsLong(argument);
  if (PyErr_Occurred()) return nullptr;
  const DeviceScope scope{int(index)};
  if (scope.status() != cudaSuccess) return raise(scope.status());
  return PyUnicode_FromFormat("%d%s", scope.device().code_architecture, scope.device().has_wgmma ? "a" : "");
}

PyObject* driver_version(PyObject*, PyObject*) {
  int version = 0;
  cudaDriverGetVersion(&version);
  return PyLong_FromLong(version);
}

template <typename Function>
PyCFunction method(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

PyMethodDef methods[] = {
    {"w4a16", method(w4a16), METH_FASTCALL,
     "w4a16(x, weight, bias, y, stream, tokens, outputs, inputs, group, bfloat16, device, plan)\n"
     "Launches the matmul. `plan` is an index into w4a16_plans, or -1 for the fastest."},
    {"w4a16_plans", method(w4a16_plans), METH_FASTCALL,
     "w4a16_plans(tokens, outputs, inputs, group, bfloat16, device)\nNames every way to run that matmul."},
    {"device_code", device_code, METH_O, "The architecture of the code that a device runs, such as '80' or '90a'."},
    {"driver_version", driver_version, METH_NOARGS,
     "The newest CUDA that the driver runs, as TOOLKIT is written, or 0."},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cuda", "awq's CUDA kernels.", -1, methods};

}  // namespace
}  // namespace awq

PyMODINIT_FUNC PyInit__cuda() {
  PyObject* module = PyModule_Create(&awq::definition);
  if (module && (PyModule_AddIntConstant(module, "TOOLKIT", CUDART_VERSION) != 0 ||  // 12010 is 12.1
                 PyModule_AddStringConstant(module, "ARCHITECTURES", AWQ_CUDA_ARCHITECTURES) != 0)) {
    Py_CLEAR(module);
  }
  return module;
}
