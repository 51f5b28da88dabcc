// Reads rows out of the matmuls' layout, so that a tied head and its embedding are one weight. A thread takes one
// value.
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "gemm/gather.h"
#include "gemm/layout.h"

namespace awq::gemm {
namespace {

__device__ __forceinline__ uint32_t word_at(const char* address) { return *reinterpret_cast<const uint32_t*>(address); }

// The weight at a row of a subpanel and an input of its K tile.
__device__ __forceinline__ float dequantize(const char* subpanel, Packing packing, int row, int input) {
  // In mma's A fragment, four lanes share a row. Each has two neighbouring inputs, and the two that lie 8 further on.
  const int lane = row / 2 * 4 + input % 8 / 2, code = input % kHalfInputs / 8 * 2 + row % 2;
  const char* half = subpanel + input / kHalfInputs * packing.half_bytes();
  int q = 0;
  for (int place = 0; place < packing.bits;) {
    const Piece piece = find_piece(kLaneBits, packing.bits, code, place);
    const uint32_t bits =
        word_at(half + packing.word_offset(piece.word, lane)) >> (input % 2 * kLaneBits + piece.shift);
    q |= (bits & ((1 << piece.size) - 1)) << place;
    place += piece.size;
  }
  const uint32_t scale =
      word_at(subpanel + packing.code_bytes() + input / packing.group * kGroupScaleBytes + row * kWordBytes);
  return float(q - int(scale & kZeroPointMask)) * __uint_as_float(scale & ~kZeroPointMask);
}

template <typename T>
__global__ void __launch_bounds__(kTileInputs) gather_rows(const __grid_constant__ Gather gather, int k_tiles) {
  const int token = blockIdx.x / k_tiles, k_tile = blockIdx.x % k_tiles, input = k_tile * kTileInputs + threadIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (input >= gather.inputs) return;

  float value = nanf("");
  if (const int64_t row = gather.rows[token]; row >= 0 && row < gather.outputs) {
    const Packing packing = {gather.bits, gather.group};
    const int64_t subpanel =
        (row / kPanelRows * k_tiles + k_tile) * kSubpanelsPerPanel + row % kPanelRows / kSubpanelRows;
    value = dequantize(static_cast<const char*>(gather.weight) + subpanel * packing.subpanel_bytes(), packing,
                       int(row % kSubpanelRows), threadIdx.x);
  }
  static_cast<uint16_t*>(gather.y)[int64_t(token) * gather.inputs + input] = uint16_t(round_pair<T>(value, value));
}

}  // namespace

cudaError_t launch(const Gather& gather, const Device& device, cudaStream_t stream) {
  const int k_tiles = ceil_div(gather.inputs, kTileInputs);
  const Launch launch(device, line_of(int64_t(gather.tokens) * k_tiles), kTileInputs, 0, stream);
  return with_type(gather.bfloat16,
                   [&](auto type) { return launch.run<gather_rows<decltype(type)>>(gather, k_tiles); });
}

}  // namespace awq::gemm
