// How the sums of a head reach the block with the tail (see stream_k.h): through L2, from each warp to its namesake.
//
// The scratch needs no clearing, and so no owner between launches. A raised flag is one certain value of 64 bits, which
// exists only while a launch runs, since its reader lowers it.
#pragma once

#include "common/warp.cuh"
#include "gemm/stream_k.h"

namespace awq::gemm {

// For a warp that holds `Sum[kSubpanels][kBlocks][4]` a lane.
template <typename Sum, int kSubpanels, int kBlocks>
class Handover {
 public:
  using Sums = Sum[kSubpanels][kBlocks][4];

  __device__ __forceinline__ Handover(void* scratch, int block, int warp, int warps)
      : own_(static_cast<char*>(scratch) + (block * warps + warp) * kBytes), block_bytes_(warps * kBytes) {}

  // Returns whether `sums` are now a CTA tile's totals, which this warp must store.
  __device__ __forceinline__ bool complete(Sums& sums, const Segment& segment) const {
    if (segment.is_head) send(sums);
    if (segment.senders > 0) receive(sums, segment.senders);
    return !segment.is_head;
  }

 private:
  static constexpr int kBytes = handover_bytes(kSubpanels * kBlocks);
  static constexpr uint64_t kRaised = 0xFFF3'7D9C'FFA5'7E61;  // NaNs, if read as floats
  // Senders whose reads are in flight together.
  static constexpr int kAtOnce = kSubpanels * kBlocks >= 8 ? 1 : kSubpanels * kBlocks >= 4 ? 2 : 4;

  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ __forceinline__ uint4* sums_at(char* slot, int subpanel, int block) {
    return reinterpret_cast<uint4*>(slot + kFlagBytes) + (subpanel * kBlocks + block) * kWarpSize + lane();
  }

  __device__ __forceinline__ void send(const Sums& sums) const {
#pragma unroll
    for (int i = 0; i < kSubpanels * kBlocks; ++i) {
      const auto& four = sums[i / kBlocks][i % kBlocks];
      const auto word = [&](int j) { return bit_cast<uint32_t>(four[j]); };
      __stcg(sums_at(own_, i / kBlocks, i % kBlocks), {word(0), word(1), word(2), word(3)});
    }
    __syncwarp();
    if (lane() == 0) asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(own_), "l"(kRaised) : "memory");
  }

  __device__ __forceinline__ void receive(Sums& sums, int senders) const {
    for (int sender = 1 + lane(); sender <= senders; sender += kWarpSize) {
      uint64_t* const flag = reinterpret_cast<uint64_t*>(own_ - sender * block_bytes_);
      for (uint64_t seen = 0; seen != kRaised;) {
        asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
      }
      *flag = 0;
    }
    __syncwarp();
#pragma unroll 1
    for (int first = 1; first <= senders; first += kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce * kSubpanels * kBlocks; ++i) {
        const int sender = first + i / (kSubpanels * kBlocks), subpanel = i / kBlocks % kSubpanels, block = i % kBlocks;
        const bool sent = kAtOnce == 1 || sender <= senders;
        const uint4 part = sent ? __ldcg(sums_at(own_ - sender * block_bytes_, subpanel, block)) : uint4{};
        auto& four = sums[subpanel][block];
        four[0] += bit_cast<Sum>(part.x), four[1] += bit_cast<Sum>(part.y);
        four[2] += bit_cast<Sum>(part.z), four[3] += bit_cast<Sum>(part.w);
      }
    }
  }

  char* const own_;
  const int block_bytes_;
};

}  // namespace awq::gemm
