// The Python module. A kernel's struct arrives as bytes and its stream as an integer. The sizes in the struct are
// checked here, and the caller answers for what its pointers point to.
#include <Python.h>

#include <algorithm>
#include <climits>
#include <cstring>

#include "attention/attention.h"
#include "elementwise/elementwise.h"
#include "gemm/fused.h"
#include "gemm/gather.h"
#include "gemm/w4a16.h"
#include "integer/integer.h"
#include "moe/moe.h"
#include "quantize/rounding.h"
#include "sampling/sampling.h"
#include "struct_layouts.h"
#include "transform/transform.h"

namespace awq {
namespace {

constexpr int kMaxCount = 1 << 29;  // so that the sum of a few is still an int
constexpr int kMaxPages = kMaxCount / kPageSlots;

// Each of these checks sets a Python error if it fails.

bool in_range(int64_t value, const char* name, int least, int most, int multiple = 1) {
  if (value >= least && value <= most && value % multiple == 0) return true;
  PyErr_Format(PyExc_ValueError, "the kernel takes %d to %d %s, in steps of %d, and got %lld", least, most, name,
               multiple, static_cast<long long>(value));
  return false;
}

bool is_count(int value, const char* name, int most = kMaxCount) { return in_range(value, name, 1, most); }

bool is_width(int value, const char* name, int most) {
  return in_range(value, name, kVectorValues, most, kVectorValues);
}

bool is_packing(int bits, int group) {
  if (has_kernels(bits) && (group == 32 || group == 64 || group == 128)) return true;
  PyErr_Format(PyExc_ValueError, "no kernel takes %d bits in groups of %d", bits, group);
  return false;
}

template <typename... Caches>
bool are_caches(const Caches&... caches) {
  return (in_range(caches.slot_stride, "values from slot to slot", 0, INT_MAX) && ...);
}

bool is_valid(const gemm::Problem& p) {
  return is_width(p.outputs, "outputs", gemm::kMaxFeatures) && is_width(p.inputs, "inputs", gemm::kMaxFeatures) &&
         is_count(p.tokens, "tokens", int(std::min<int64_t>(gemm::kMaxTokens, gemm::kMaxResults / p.outputs))) &&
         is_packing(p.bits, p.group);
}

bool is_valid(const gemm::FusedProblem& p) {
  const auto is_even = [](int count, const char* name) {
    return in_range(count, name, gemm::kFusedMultiple, gemm::kMaxFeatures, gemm::kFusedMultiple);
  };
  return is_valid(static_cast<const gemm::Problem&>(p)) && is_count(p.tokens, "tokens", gemm::kMaxFusedTokens) &&
         (!p.x_squares || is_even(p.inputs, "inputs")) && (!(p.gated || p.residual) || is_even(p.outputs, "outputs"));
}

bool is_valid(const gemm::Gather& p) {
  return is_count(p.tokens, "tokens") && is_count(p.outputs, "rows") &&
         is_count(p.inputs, "features", gemm::kMaxFeatures) && is_packing(p.bits, p.group);
}

bool is_valid(const integer::Problem& p) {
  return is_valid(static_cast<const gemm::Problem&>(p)) &&
         in_range(p.inputs, "inputs", integer::kInputsMultiple, integer::kMaxInputs, integer::kInputsMultiple) &&
         in_range(p.bits, "bits", integer::kWeightBits, integer::kWeightBits) &&
         in_range(p.group, "inputs a group", integer::kGroup, integer::kGroup);
}

bool is_valid(const transform::Problem& p) {
  return is_count(p.tokens, "tokens") && is_count(p.rows, "rows", transform::kMaxRows) &&
         in_range(p.columns, "columns", transform::kTile, transform::kMaxColumns, transform::kTile);
}

bool is_valid(const elementwise::Norm& p) {
  return is_count(p.tokens, "tokens") && is_width(p.features, "features", elementwise::kMaxNormFeatures);
}

bool is_valid(const elementwise::Gate& p) {
  return is_count(p.tokens, "tokens") && is_width(p.features, "features", kMaxCount);
}

bool is_valid(const elementwise::Rotary& p) {
  constexpr int kMost = elementwise::kMaxRotaryHeadSize;
  return are_caches(p.keys, p.values) && is_count(p.tokens, "tokens") && is_count(p.heads, "heads") &&
         is_count(p.key_heads, "key heads") && in_range(p.head_size, "values a head", 2, kMost, 2) &&
         in_range(p.rotated, "rotated values", 2, kMost, 2) && is_count(p.table_rows, "positions") &&
         in_range(p.cache_slots, "slots", 0, INT_MAX);
}

bool is_valid(const attention::Problem& p) {
  constexpr int kMaxRows = kMaxCount, kMaxHeads = 1 << 12;
  return are_caches(p.keys, p.values, p.key_grids, p.value_grids) && is_count(p.tokens, "tokens") &&
         is_count(p.sequences, "sequences") && is_count(p.heads, "heads", std::min(kMaxHeads, kMaxRows / p.tokens)) &&
         is_count(p.key_heads, "key heads", p.heads) &&
         is_width(p.head_size, "values a head", attention::kMaxHeadSize) && in_range(p.bits, "bits", 4, 16, 4) &&
         is_count(p.max_queries, "queries a sequence", p.tokens) &&
         in_range(p.page_count, "pages", p.pages ? 1 : 0, kMaxPages) &&
         in_range(p.cache_slots, "slots", 1, kMaxCount, p.pages ? kPageSlots : 1) &&
         in_range(p.window, "keys a window", 0, 2 * kMaxCount) && is_count(p.splits, "splits", attention::kMaxSplits);
}

bool is_valid(const attention::Append& p) {
  return are_caches(p.keys, p.values, p.key_grids, p.value_grids) && is_count(p.tokens, "tokens") &&
         is_count(p.heads, "heads") && is_count(p.key_heads, "key heads") &&
         in_range(p.head_size, "values a head", kWarpSize, attention::kMaxHeadSize, kWarpSize) &&
         in_range(p.cache_slots, "slots", 0, INT_MAX) && in_range(p.bits, "bits", 4, 8, 4);
}

bool is_valid(const moe::Logits& p) {
  return is_count(p.tokens, "tokens", moe::kMaxLogitTokens) && is_count(p.experts, "experts", moe::kMaxExperts) &&
         is_width(p.features, "features", gemm::kMaxFeatures);
}

bool is_valid(const moe::Choice& p) {
  return is_count(p.tokens, "tokens") && is_count(p.experts, "experts", moe::kMaxExperts) &&
         is_count(p.chosen, "experts a token", moe::kMaxChosen);
}

bool is_valid(const moe::Layer& p) {
  return is_count(p.tokens, "tokens", moe::kMaxSlots) &&
         is_count(p.chosen, "experts a token", moe::kMaxSlots / p.tokens) &&
         is_count(p.experts, "experts", moe::kMaxExperts) && is_width(p.hidden, "features", moe::kMaxFeatures) &&
         is_width(p.intermediate, "features", moe::kMaxFeatures) && is_packing(p.gate_up_bits, p.gate_up_group) &&
         is_packing(p.down_bits, p.down_group);
}

bool is_valid(const quantize::Panel& p) {
  return is_count(p.problems, "problems") && is_count(p.channels, "channels", quantize::kMaxPanelChannels) &&
         is_count(p.columns, "columns") && is_count(p.max_code, "as the largest code", UCHAR_MAX);
}

bool is_valid(const sampling::Problem& p) {
  return is_count(p.rows, "rows") && is_count(p.vocabulary, "logits a row") &&
         in_range(p.page_count, "pages", 0, kMaxPages) && in_range(p.biases, "biases", 0, kMaxCount);
}

// Reads positional arguments in order. After the first failure, which sets a Python error, it reads zeros.
class Arguments {
 public:
  Arguments(PyObject* const* items, Py_ssize_t count) : next_(items), end_(items + count) {}

  int64_t number() { return available() ? PyLong_AsLongLong(*next_++) : 0; }

  template <typename Problem>
  Problem problem() {
    Problem result = {};
    char* bytes;
    Py_ssize_t size;
    if (!available() || PyBytes_AsStringAndSize(*next_++, &bytes, &size) != 0) return result;
    if (size_t(size) == sizeof(result)) {
      std::memcpy(&result, bytes, sizeof(result));
      is_valid(result);
    } else {
      PyErr_Format(PyExc_TypeError, "the kernel's struct has %zu bytes, not %zd", sizeof(result), size);
    }
    return result;
  }

  bool finish() {
    if (!PyErr_Occurred() && next_ != end_) PyErr_SetString(PyExc_TypeError, "too many arguments");
    return !PyErr_Occurred();
  }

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
  const int64_t index = arguments.number();
  if (!arguments.finish() || !in_range(index, "as a device index", 0, kMaxDevices - 1)) return false;
  PyThreadState* state = PyEval_SaveThread();  // a launch blocks while the stream's queue is full
  const DeviceScope scope(static_cast<int>(index));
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

// Reads the last two arguments, a stream and its device, and runs `work` there. Returns false with a Python error set.
template <typename Work>
bool on_stream(Arguments& arguments, Work work) {
  const cudaStream_t stream = reinterpret_cast<cudaStream_t>(arguments.number());
  return on_device(arguments, [&](const Device& device) { return work(device, stream); });
}

template <typename Start>
PyObject* launch_on_stream(Arguments& arguments, Start start) {
  if (!on_stream(arguments, start)) return nullptr;
  Py_RETURN_NONE;
}

template <typename Problem>
PyObject* launch_problem(Arguments& arguments) {
  const Problem problem = arguments.problem<Problem>();
  return launch_on_stream(arguments,
                          [&](const Device& device, cudaStream_t stream) { return launch(problem, device, stream); });
}

// Launches a matmul by the index of a plan, or by -1 for the fastest. If the plan needs scratch and the problem has
// none, it launches nothing and returns the number of bytes.
template <typename Problem>
PyObject* launch_matmul(Arguments& a) {
  const Problem problem = a.problem<Problem>();
  const int64_t index = a.number();
  int missing_bytes = 0;
  const auto run = [&](const Device& device, cudaStream_t stream) {
    const auto start = [&](const auto& plan) {
      missing_bytes = problem.scratch ? 0 : plan.scratch_bytes();
      return missing_bytes ? cudaSuccess : plan.kernel->launch(problem, plan, device, stream);
    };
    if (index < 0) return start(choose_plan(problem, device));
    const auto plans = all_plans(problem, device);
    return index < int64_t(plans.size()) ? start(plans[index]) : cudaErrorInvalidValue;
  };
  return on_stream(a, run) ? PyLong_FromLong(missing_bytes) : nullptr;
}

PyObject* name_of(const gemm::Plan& plan) {
  return PyUnicode_FromFormat("%s %dx%d, %d clusters of %d, %d sharers, %d an SM, %d stages%s", plan.kernel->family,
                              plan.rows, plan.kernel->tokens, plan.clusters, plan.splits, plan.work.sharers,
                              plan.blocks_per_sm, plan.stages, plan.staged_output ? ", staged output" : "");
}

PyObject* name_of(const integer::Plan& plan) {
  return PyUnicode_FromFormat("%s %dx%d, %d blocks, %d sharers", plan.kernel->family, plan.kernel->rows,
                              plan.kernel->tokens, plan.blocks, plan.work.sharers);
}

template <typename Problem>
PyObject* name_plans(Arguments& a) {
  const Problem problem = a.problem<Problem>();
  decltype(all_plans(problem, Device{})) plans;
  const auto list = [&](const Device& device, cudaStream_t) { return plans = all_plans(problem, device), cudaSuccess; };
  PyObject* names = on_stream(a, list) ? PyTuple_New(Py_ssize_t(plans.size())) : nullptr;
  for (size_t i = 0; names && i < plans.size(); ++i) {
    PyObject* name = name_of(plans[i]);
    if (!name || PyTuple_SetItem(names, Py_ssize_t(i), name) != 0) Py_CLEAR(names);
  }
  return names;
}

PyObject* attention_splits(Arguments& a) {
  const attention::Problem problem = a.problem<attention::Problem>();
  int splits = 0;
  const auto choose = [&](const Device& device, cudaStream_t) {
    return splits = attention::choose_splits(problem, device), cudaSuccess;
  };
  return on_stream(a, choose) ? PyLong_FromLong(splits) : nullptr;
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
    method<launch_matmul<gemm::Problem>>(
        "w4a16", "Launches the matmul, by an index into w4a16_plans, or by -1 for the fastest plan."),
    method<name_plans<gemm::Problem>>("w4a16_plans", "Names every way to run a matmul."),
    method<launch_problem<gemm::FusedProblem>>("fused_w4a16", "Launches the decode matmul with a gate or a norm."),
    method<launch_problem<gemm::Gather>>("gather", "Launches the lookup of rows in a quantized weight."),
    method<launch_matmul<integer::Problem>>("integer_matmul",
                                            "Launches the integer matmul, by an index into integer_plans or by -1."),
    method<name_plans<integer::Problem>>("integer_plans", "Names every way to run an integer matmul."),
    method<launch_problem<transform::Problem>>("kronecker",
                                               "Launches the Kronecker transform, with or without rounding."),
    method<launch_problem<elementwise::Norm>>("rms_norm", "Launches RMSNorm."),
    method<launch_problem<elementwise::Gate>>("gated_activation", "Launches the gated activation."),
    method<launch_problem<elementwise::Rotary>>("rotate_and_cache",
                                                "Launches the rotary embedding and the cache write."),
    method<attention_splits>("attention_splits", "Into how many parts attention will divide each sequence's keys."),
    method<launch_problem<attention::Problem>>("cached_attention", "Launches attention."),
    method<launch_problem<attention::Append>>("quantize_and_cache", "Launches the write to a quantized cache."),
    method<launch_problem<moe::Logits>>("router_logits", "Launches a router's matmul, for a few tokens."),
    method<launch_problem<moe::Choice>>("choose_experts",
                                        "Launches the softmax and the choice of each token's experts."),
    method<launch_problem<moe::Layer>>("quantized_experts", "Launches a layer of experts."),
    method<launch_problem<quantize::Panel>>("round_panel",
                                            "Launches the quantizer's rounding of a few input channels."),
    method<launch_problem<sampling::Problem>>("sample", "Launches the choice of a token from each row of logits."),
    method<device_code>("device_code", "The architecture of the code that a device runs, such as '80' or '90a'."),
    method<driver_version>("driver_version", "The newest CUDA that the driver runs, written as TOOLKIT is, or 0."),
    {"struct_layouts", struct_layouts, METH_NOARGS, "The name, size and fields of each kernel's struct."},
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
