#include "common/device.h"

#include <algorithm>
#include <mutex>

#include "common/launch.cuh"

namespace awq {
namespace {

// No attribute tells sm_90a code from sm_90 code, so the probe says it through its launch bound.
constexpr int kPlainProbeThreads = 32;
constexpr int kWgmmaProbeThreads = 64;
__global__ void __launch_bounds__(kIsHopperCode ? kWgmmaProbeThreads : kPlainProbeThreads) probe() {}

// Looked up at run time: linking the driver would keep the extension from loading on a machine without one.
struct Driver {
  decltype(&cuCtxGetCurrent) get_context = nullptr;
  decltype(&cuCtxSetCurrent) set_context = nullptr;
  decltype(&cuTensorMapEncodeTiled) encode_tensor_map = nullptr;
  cudaError_t status = cudaSuccess;

  Driver() {
    find("cuCtxGetCurrent", get_context);
    find("cuCtxSetCurrent", set_context);
    find("cuTensorMapEncodeTiled", encode_tensor_map);
  }

  template <typename Function>
  void find(const char* name, Function& function) {
    if (status != cudaSuccess) return;
    void* address = nullptr;
#if CUDART_VERSION >= 12050
    constexpr int kInterfaceVersion = 12000;
    status = cudaGetDriverEntryPointByVersion(name, &address, kInterfaceVersion, cudaEnableDefault, nullptr);
#else
    status = cudaGetDriverEntryPoint(name, &address, cudaEnableDefault, nullptr);
#endif
    if (status == cudaSuccess && !address) status = cudaErrorInsufficientDriver;
    function = reinterpret_cast<Function>(address);
  }
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

cudaError_t count_clusters(Device& device) {
  device.cluster_capacity[1] = device.sm_count;
  AWQ_TRY(cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, device.shared_bytes_per_block));
  for (int size = 2; size <= kMaxClusterSize && device.has_wgmma; ++size) {
    const Launch launch(device, dim3(size), kPlainProbeThreads, device.shared_bytes_per_block, nullptr, size);
    AWQ_TRY(cudaOccupancyMaxActiveClusters(&device.cluster_capacity[size], probe, &launch.config));
  }
  return cudaSuccess;
}

cudaError_t read_rates(Device& device) {
  const auto read = [&](int& value, cudaDeviceAttr name) { return cudaDeviceGetAttribute(&value, name, device.index); };
  int sm_kilohertz, memory_kilohertz, bus_bits, major, minor;
  AWQ_TRY(read(sm_kilohertz, cudaDevAttrClockRate));
  AWQ_TRY(read(memory_kilohertz, cudaDevAttrMemoryClockRate));
  AWQ_TRY(read(bus_bits, cudaDevAttrGlobalMemoryBusWidth));
  AWQ_TRY(read(major, cudaDevAttrComputeCapabilityMajor));
  AWQ_TRY(read(minor, cudaDevAttrComputeCapabilityMinor));
  constexpr double kTransfersPerClock = 2, kUsualBytesPerSm = 4;  // where memory is the host's, a rate may read as 0
  const double bytes_per_clock = kTransfersPerClock * memory_kilohertz * (bus_bits / 8) / std::max(sm_kilohertz, 1);
  device.bytes_per_clock =
      sm_kilohertz > 0 && bytes_per_clock > 0 ? bytes_per_clock : kUsualBytesPerSm * device.sm_count;
  device.mma_clocks = mma_clocks_of(major, minor);
  return cudaSuccess;
}

cudaError_t inspect(Device& device) {
  const auto read = [&](int& value, cudaDeviceAttr name) { return cudaDeviceGetAttribute(&value, name, device.index); };
  AWQ_TRY(read(device.sm_count, cudaDevAttrMultiProcessorCount));
  AWQ_TRY(read(device.shared_bytes_per_block, cudaDevAttrMaxSharedMemoryPerBlockOptin));
  AWQ_TRY(read(device.shared_bytes_per_sm, cudaDevAttrMaxSharedMemoryPerMultiprocessor));
  AWQ_TRY(read_rates(device));
  cudaFuncAttributes code;
  AWQ_TRY(cudaFuncGetAttributes(&code, probe));
  device.code_architecture = code.ptxVersion;
  device.has_wgmma = code.maxThreadsPerBlock == kWgmmaProbeThreads;
  // Older code holds no wait, even where the driver has compiled it for a newer card. Older drivers' graphs have no
  // edge for such a start, and any launch may be captured.
  constexpr int kFirstDriverWithEdgeData = 12030;
  int driver_version;
  AWQ_TRY(cudaDriverGetVersion(&driver_version));
  device.overlaps_kernels = device.code_architecture >= 90 && driver_version >= kFirstDriverWithEdgeData;
  return count_clusters(device);
}

// Inspects the current card on first use. A failure isn't remembered: it may have been a lack of memory.
cudaError_t known_device(int index, const Device*& device) {
  static Device devices[kMaxDevices];
  static std::atomic<bool> known[kMaxDevices];
  static std::mutex mutex;
  device = &devices[index];
  if (known[index]) return cudaSuccess;
  const std::lock_guard<std::mutex> lock(mutex);
  if (known[index]) return cudaSuccess;
  devices[index].index = index;
  AWQ_TRY(inspect(devices[index]));
  known[index] = true;
  return cudaSuccess;
}

// Axes go from the innermost, whose stride is left out; strides count bytes.
cudaError_t describe(TensorMap* map, const void* data, int rank, const cuuint64_t* shape, const cuuint64_t* strides,
                     int box_rows, CUtensorMapL2promotion promotion) {
  constexpr cuuint32_t kBoxColumns = 64;
  const cuuint32_t box[] = {kBoxColumns, cuuint32_t(box_rows), 1}, element_strides[] = {1, 1, 1};
  const CUresult result = driver().encode_tensor_map(
      map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(data), shape, strides, box, element_strides,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace

DeviceScope::DeviceScope(int index) : status_(driver().status) {
  if (status_ == cudaSuccess && (index < 0 || index >= kMaxDevices)) status_ = cudaErrorInvalidDevice;
  if (status_ != cudaSuccess) return;
  entered_ = driver().get_context(&previous_) == CUDA_SUCCESS;
  status_ = cudaSetDevice(index);
  if (status_ == cudaSuccess) status_ = known_device(index, device_);
}

DeviceScope::~DeviceScope() {
  CUcontext current;
  if (entered_ && driver().get_context(&current) == CUDA_SUCCESS && current != previous_) {
    driver().set_context(previous_);
  }
}

cudaError_t make_tensor_map(TensorMap* map, const void* matrix, int rows, int columns, int box_rows) {
  const cuuint64_t shape[] = {cuuint64_t(columns), cuuint64_t(rows)}, strides[] = {cuuint64_t(columns) * kValueBytes};
  return describe(map, matrix, 2, shape, strides, box_rows, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

cudaError_t make_cache_tensor_map(TensorMap* map, const Cache& cache, int slots, int heads, int head_size,
                                  int box_rows) {
  const cuuint64_t shape[] = {cuuint64_t(head_size), cuuint64_t(slots), cuuint64_t(heads)};
  const cuuint64_t strides[] = {cuuint64_t(cache.slot_stride) * kValueBytes,
                                cuuint64_t(cache.head_stride) * kValueBytes};
  // A head's two boxes are asked for together, and widening either to the other only slows them.
  return describe(map, cache.data, 3, shape, strides, box_rows, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

}  // namespace awq
