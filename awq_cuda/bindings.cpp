// The Python module. Pointers and streams arrive as integers, and the caller answers for what they point to.
#include <Python.h>

#include <algorithm>
#include <climits>

#include "attention/attention.h"
#include "elementwise/elementwise.h"
#include "gemm/w4a16.h"
#include "integer/integer.h"
#include "moe/moe.h"
#include "quantize/rounding.h"
#include "transform/transform.h"

namespace awq {
namespace {

// Reads positional arguments in order. After the first failure, which sets a Python error, it reads zeros.
class Arguments {
 public:
  Arguments(PyObject* const* items, Py_ssize_t count) : next_(items), end_(items + count) {}

  int64_t wide() { return available() ? PyLong_AsLongLong(*next_++) : 0; }
  float real() { return available() ? float(PyFloat_AsDouble(*next_++)) : 0; }
  bool flag() { return wide() != 0; }

  template <typename T = void>
  T* pointer() {
    return reinterpret_cast<T*>(wide());
  }

  Cache cache() { return {pointer<uint16_t>(), number("values from slot to slot", 0, INT_MAX), wide()}; }

  int number(const char* name, int least, int most, int multiple = 1) {
    const int64_t value = wide();
    if (!PyErr_Occurred() && (value < least || value > most || value % multiple != 0)) {
      PyErr_Format(PyExc_ValueError, "the kernel takes %d to %d %s, in steps of %d, and got %lld", least, most, name,
                   multiple, static_cast<long long>(value));
    }
    return int(value);
  }

  int count(const char* name, int most = kMaxCount) { return number(name, 1, most); }
  int width(const char* name, int most) { return number(name, kVectorValues, most, kVectorValues); }

  int group() { return number("inputs a group", gemm::kMinGroup, gemm::kTileInputs, gemm::kMinGroup); }

  bool finish() {
    if (!PyErr_Occurred() && next_ != end_) PyErr_SetString(PyExc_TypeError, "too many arguments");
    return !PyErr_Occurred();
  }

  static constexpr int kMaxCount = 1 << 29;  // so that the sum of a few is still an int

 private:
  bool available() {
    if (!PyErr_Occurred() && next_ == end_) PyErr_SetString(PyExc_TypeError, "too few arguments");
    return !PyErr_Occurred();
  }

  PyObject* const* next_;
  PyObject* const* end_;
};

// Reads the last argument, a device, and runs `work` there. Returns false with a Python error set.
template <typename Work>
bool on_device(Arguments& arguments, Work work) {
  const int index = arguments.number("as a device index", 0, kMaxDevices - 1);
  if (!arguments.finish()) return false;
  PyThreadState* state = PyEval_SaveThread();  // a launch blocks while the stream's queue is full
  const DeviceScope scope(index);
  const cudaError_t error = scope.status() == cudaSuccess ? work(scope.device()) : scope.status();
  PyEval_RestoreThread(state);
  if (error == cudaSuccess) return true;
  cudaGetLastError();  // or a later call would report it again
  if (error == kTooLargeForCard) {
    PyErr_SetString(PyExc_ValueError, "it needs more shared memory or registers than this card has");
  } else {
    PyErr_Format(PyExc_RuntimeError, "%s (%s)", cudaGetErrorString(error), cudaGetErrorName(error));
  }
  return false;
}

// Reads the last two arguments, a stream and its device.
template <typename Start>
PyObject* on_stream(Arguments& arguments, Start start) {
  const cudaStream_t stream = arguments.pointer<CUstream_st>();
  if (!on_device(arguments, [&](const Device& device) { return start(device, stream); })) return nullptr;
  Py_RETURN_NONE;
}

template <typename Problem>
PyObject* launch_problem(Arguments& arguments, const Problem& problem) {
  return on_stream(arguments,
                   [&](const Device& device, cudaStream_t stream) { return launch(problem, device, stream); });
}

template <typename Item, typename Name>
PyObject* names_of(const std::vector<Item>& items, Name name_of) {
  PyObject* names = PyTuple_New(Py_ssize_t(items.size()));
  for (size_t i = 0; names && i < items.size(); ++i) {
    PyObject* name = name_of(items[i]);
    if (!name || PyTuple_SetItem(names, Py_ssize_t(i), name) != 0) Py_CLEAR(names);
  }
  return names;
}

// Each of these takes the fields of its struct, in order.

gemm::Problem read_matmul(Arguments& a) {
  return {a.pointer(),
          a.pointer(),
          a.pointer(),
          a.pointer(),
          a.count("tokens", gemm::kMaxTokens),
          a.width("outputs", gemm::kMaxFeatures),
          a.width("inputs", gemm::kMaxFeatures),
          a.group(),
          a.flag()};
}

PyObject* w4a16(Arguments& a) {
  const gemm::Problem problem = read_matmul(a);
  const int64_t index = a.wide();
  return on_stream(a, [&](const Device& device, cudaStream_t stream) {
    const auto start = [&](const gemm::Plan& plan) { return plan.kernel->launch(problem, plan, device, stream); };
    if (index < 0) return start(gemm::choose_plan(problem, device));
    const std::vector<gemm::Plan> plans = gemm::all_plans(problem, device);
    return index < int64_t(plans.size()) ? start(plans[index]) : cudaErrorInvalidValue;
  });
}

PyObject* w4a16_plans(Arguments& a) {
  const gemm::Problem problem = read_matmul(a);
  std::vector<gemm::Plan> plans;
  if (!on_device(a, [&](const Device& device) { return plans = gemm::all_plans(problem, device), cudaSuccess; }))
    return nullptr;
  return names_of(plans, [](const gemm::Plan& plan) {
    return PyUnicode_FromFormat("%s %dx%d, %d clusters of %d, %d stages%s", plan.kernel->family, plan.kernel->rows,
                                plan.kernel->tokens, plan.clusters, plan.splits, plan.stages,
                                plan.staged_output ? ", staged output" : "");
  });
}

PyObject* integer_matmul(Arguments& a) {
  const integer::Problem problem = {
      {a.pointer(), a.pointer(), a.pointer(), a.pointer(), a.count("tokens", gemm::kMaxTokens),
       a.width("outputs", gemm::kMaxFeatures),
       a.number("inputs", integer::kInputsMultiple, integer::kMaxInputs, integer::kInputsMultiple), integer::kGroup,
       a.flag()},
      a.pointer(),
      a.flag()};
  const int64_t index = a.wide();
  return on_stream(a, [&](const Device& device, cudaStream_t stream) {
    if (problem.nibbles && !integer::has_int4_tensor_cores(device.code_architecture)) return cudaErrorInvalidValue;
    if (index < 0) return integer::choose_kernel(problem, device).launch(problem, device, stream);
    const std::vector<integer::Kernel> kernels = integer::all_kernels(device);
    return index < int64_t(kernels.size()) ? kernels[index].launch(problem, device, stream) : cudaErrorInvalidValue;
  });
}

PyObject* integer_plans(Arguments& a) {
  std::vector<integer::Kernel> kernels;
  if (!on_device(a, [&](const Device& device) { return kernels = integer::all_kernels(device), cudaSuccess; }))
    return nullptr;
  return names_of(kernels, [](const integer::Kernel& kernel) {
    return PyUnicode_FromFormat("%s %dx%d", kernel.family, kernel.rows, kernel.tokens);
  });
}

PyObject* kronecker(Arguments& a) {
  using namespace transform;
  return launch_problem(
      a, Problem{a.pointer(), a.pointer(), a.pointer(), a.pointer(), a.count("tokens"), a.count("rows", kMaxRows),
                 a.number("columns", kTile, kMaxColumns, kTile), Result(a.wide()), a.real(), int(a.wide()), a.flag()});
}

PyObject* rms_norm(Arguments& a) {
  return launch_problem(a,
                        elementwise::Norm{a.pointer(), a.pointer(), a.pointer<float>(), a.pointer(), a.count("tokens"),
                                          a.width("features", elementwise::kMaxNormFeatures), a.real(), a.flag()});
}

PyObject* gated_activation(Arguments& a) {
  return launch_problem(
      a, elementwise::Gate{a.pointer(), a.pointer(), a.count("tokens"), a.width("features", Arguments::kMaxCount),
                           elementwise::Activation(a.wide()), a.flag()});
}

PyObject* rotate_and_cache(Arguments& a) {
  constexpr int kMost = elementwise::kMaxRotaryHeadSize;
  return launch_problem(
      a, elementwise::Rotary{a.pointer(), a.pointer<int>(), a.pointer<int>(), a.pointer<float>(), a.pointer<float>(),
                             a.pointer<float>(), a.pointer(), a.cache(), a.cache(), a.count("tokens"), a.count("heads"),
                             a.count("key heads"), a.number("values a head", 2, kMost, 2),
                             a.number("rotated values", 2, kMost, 2), a.count("positions"),
                             a.number("slots", 0, INT_MAX), a.real(), a.flag(), a.flag()});
}

attention::Problem read_attention(Arguments& a) {
  constexpr int kMaxRows = Arguments::kMaxCount, kMaxHeads = 1 << 12;
  attention::Problem problem = {
      a.pointer<uint16_t>(), a.pointer<uint16_t>(), a.cache(),       a.cache(), a.cache(), a.cache(),
      a.pointer<int>(),      a.pointer<int>(),      a.pointer<int>()};
  problem.tokens = a.count("tokens"), problem.sequences = a.count("sequences");
  problem.heads = a.count("heads", std::min(kMaxHeads, kMaxRows / std::max(problem.tokens, 1)));
  problem.key_heads = a.count("key heads", problem.heads);
  problem.head_size = a.width("values a head", attention::kMaxHeadSize), problem.cache_slots = a.count("slots");
  problem.bits = a.number("bits", 4, 16, 4);
  problem.max_queries = a.count("queries a sequence", problem.tokens),
  problem.window = a.number("keys a window", 0, 2 * Arguments::kMaxCount);
  problem.scale = a.real(), problem.softcap = a.real(), problem.causal = a.flag(), problem.bfloat16 = a.flag();
  return problem;
}

PyObject* attention_splits(Arguments& a) {
  const attention::Problem problem = read_attention(a);
  int splits = 0;
  const auto choose = [&](const Device& device) {
    return splits = attention::choose_splits(problem, device), cudaSuccess;
  };
  return on_device(a, choose) ? PyLong_FromLong(splits) : nullptr;
}

PyObject* cached_attention(Arguments& a) {
  attention::Problem problem = read_attention(a);
  problem.splits = a.count("splits", attention::kMaxSplits), problem.partial = a.pointer<float>();
  return launch_problem(a, problem);
}

PyObject* quantize_and_cache(Arguments& a) {
  return launch_problem(
      a, attention::Append{a.pointer(), a.pointer(), a.pointer(), a.pointer<int>(), a.pointer<float>(),
                           a.pointer<float>(), a.pointer<uint16_t>(), a.cache(), a.cache(), a.cache(), a.cache(),
                           a.count("tokens"), a.count("heads"), a.count("key heads"),
                           a.number("values a head", kWarpSize, attention::kMaxHeadSize, kWarpSize),
                           a.number("slots", 0, INT_MAX), a.number("bits", 4, 8, 4), a.flag()});
}

PyObject* router_logits(Arguments& a) {
  return launch_problem(
      a, moe::Logits{a.pointer(), a.pointer(), a.pointer(), a.count("tokens", moe::kMaxLogitTokens),
                     a.count("experts", moe::kMaxExperts), a.width("features", gemm::kMaxFeatures), a.flag()});
}

PyObject* choose_experts(Arguments& a) {
  return launch_problem(a, moe::Choice{a.pointer(), a.pointer<int>(), a.pointer<float>(), a.count("tokens"),
                                       a.count("experts", moe::kMaxExperts),
                                       a.count("experts a token", moe::kMaxChosen), a.flag(), a.flag()});
}

PyObject* quantized_experts(Arguments& a) {
  moe::Layer layer = {a.pointer(), a.pointer<int>(), a.pointer<float>(), a.pointer(),     a.pointer(),
                      a.pointer(), a.pointer(),      a.pointer(),        a.pointer<int>()};
  layer.tokens = a.count("tokens", moe::kMaxSlots);
  layer.chosen = a.count("experts a token", moe::kMaxSlots / std::max(layer.tokens, 1));
  layer.experts = a.count("experts", moe::kMaxExperts);
  layer.hidden = a.width("features", moe::kMaxFeatures), layer.intermediate = a.width("features", moe::kMaxFeatures);
  layer.gate_up_group = a.group(), layer.down_group = a.group();
  layer.activation = elementwise::Activation(a.wide()), layer.bfloat16 = a.flag();
  return launch_problem(a, layer);
}

PyObject* round_panel(Arguments& a) {
  return launch_problem(
      a, quantize::Panel{a.pointer<float>(), a.pointer<float>(), a.pointer<float>(), a.pointer<float>(),
                         a.count("problems"), a.count("channels", quantize::kMaxPanelChannels), a.count("columns"),
                         a.count("as the largest code", UCHAR_MAX), a.wide(), a.wide(), a.wide()});
}

PyObject* device_code(Arguments& a) {
  Device found;
  if (!on_device(a, [&](const Device& device) { return found = device, cudaSuccess; })) return nullptr;
  return PyUnicode_FromFormat("%d%s", found.code_architecture, found.has_wgmma ? "a" : "");
}

PyObject* driver_version(Arguments& a) {
  int version = 0;
  cudaDriverGetVersion(&version);
  return a.finish() ? PyLong_FromLong(version) : nullptr;
}

template <PyObject* (*kFunction)(Arguments&)>
PyObject* call(PyObject*, PyObject* const* items, Py_ssize_t count) {
  Arguments arguments(items, count);
  return kFunction(arguments);
}

template <PyObject* (*kFunction)(Arguments&)>
PyMethodDef method(const char* name, const char* purpose) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call<kFunction>)), METH_FASTCALL, purpose};
}

PyMethodDef methods[] = {
    method<w4a16>("w4a16", "Launches the matmul, by an index into w4a16_plans, or by -1 for the fastest plan."),
    method<w4a16_plans>("w4a16_plans", "Names every way to run a matmul."),
    method<integer_matmul>("integer_matmul", "Launches the integer matmul, by an index into integer_plans or by -1."),
    method<integer_plans>("integer_plans", "Names every way to run an integer matmul."),
    method<kronecker>("kronecker", "Launches the Kronecker transform, with or without rounding."),
    method<rms_norm>("rms_norm", "Launches RMSNorm."),
    method<gated_activation>("gated_activation", "Launches the gated activation."),
    method<rotate_and_cache>("rotate_and_cache", "Launches the rotary embedding and the cache write."),
    method<attention_splits>("attention_splits", "Into how many parts attention will divide each sequence's keys."),
    method<cached_attention>("cached_attention", "Launches attention."),
    method<quantize_and_cache>("quantize_and_cache", "Launches the write to a quantized cache."),
    method<router_logits>("router_logits", "Launches a router's matmul, for a few tokens."),
    method<choose_experts>("choose_experts", "Launches the softmax and the choice of each token's experts."),
    method<quantized_experts>("quantized_experts", "Launches a layer of experts."),
    method<round_panel>("round_panel", "Launches the quantizer's rounding of a few input channels."),
    method<device_code>("device_code", "The architecture of the code that a device runs, such as '80' or '90a'."),
    method<driver_version>("driver_version", "The newest CUDA that the driver runs, written as TOOLKIT is, or 0."),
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
