// What the two attention kernels have in common: their grid, and how results leave them.
#pragma once

#include "attention/softmax.cuh"
#include "common/launch.cuh"

namespace awq::attention {

// The grid's x is [block of rows][run of key heads], and its y the split.
struct LaunchGrid {
  dim3 blocks;
  int row_blocks;  // for few rows, of each sequence; otherwise of all together
  int head_runs, block_heads;
};

struct Kernel {
  int rows;  // of a block
  int piece_keys;
  int blocks_per_sm;  // that fill the card
  bool for_few_rows;  // if so, blocks can divide a sequence's keys
  bool takes_several_heads;
  cudaError_t (*launch)(const Problem&, const LaunchGrid&, const Device&, cudaStream_t);
};

constexpr int kMaxWgmmaHeadSize = 128;

Kernel mma_kernel(const Problem& problem, const Device& device);
Kernel wgmma_kernel(const Problem& problem);

inline bool has_few_rows(const Problem& problem) {
  return problem.max_queries == 1 || int64_t(problem.max_queries) * problem.group() <= kTileRows;
}

// Rows are cut into blocks sequence by sequence. Numbering those of sequence b from here leaves few numbers unused.
AWQ_HOST_DEVICE inline int first_row_block(int first_query, int sequence, int group, int block_rows) {
  return first_query * group / block_rows + sequence;
}

struct Place {
  // For few rows, every sequence has the same number of blocks.
  __device__ __forceinline__ explicit Place(const LaunchGrid& grid)
      : key_head(blockIdx.x % grid.head_runs * grid.block_heads),
        row_block(blockIdx.x / grid.head_runs % grid.row_blocks),
        sequence(blockIdx.x / grid.head_runs / grid.row_blocks), row_blocks(grid.row_blocks) {}

  // For many, each has what it needs, and a block searches for its own.
  template <bool kFewRows, int kRows>
  static __device__ __forceinline__ Place of(const Problem& problem, const LaunchGrid& grid) {
    Place place(grid);
    if constexpr (!kFewRows) place.choose_sequence<kRows>(problem, place.narrow_down<kRows>(problem));
    return place;
  }

  // Calls `visit(first_row)` for this block's rows. The last ones see the most keys, so they go first.
  template <int kRows, typename Visit>
  __device__ __forceinline__ void for_own_rows(int rows, Visit visit) const {
#pragma unroll 1
    for (int block = ceil_div(rows, kRows) - 1 - row_block; block >= 0; block -= row_blocks) visit(block * kRows);
  }

  int key_head, row_block, sequence, row_blocks;

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ __forceinline__ int first_query(const Problem& problem, int sequence) {
    return min(max(problem.query_starts[sequence], 0), problem.tokens);
  }

  // Moves on to the first of at most 32 sequences that hold this block, and returns their number.
  template <int kRows>
  __device__ __forceinline__ int narrow_down(const Problem& problem) {
    const int index = row_block;
    int count = problem.sequences;
    while (count > kWarpSize) {
      const int stride = round_up(ceil_div(count, kWarpSize), kWarpSize), tried = sequence + lane() * stride;
      const bool inside = lane() * stride < count;
      const int first =
          inside && tried > 0 ? first_row_block(first_query(problem, tried), tried, problem.group(), kRows) : 0;
      const int last = kWarpSize - 1 - __clz(__ballot_sync(kAllLanes, inside && first <= index) | 1);
      sequence += last * stride, row_block = index - __shfl_sync(kAllLanes, first, last);
      count = min(stride, count - last * stride);
    }
    return count;
  }

  // A lane looks at one sequence. The longest go first, so that the grid ends on short blocks.
  template <int kRows>
  __device__ __forceinline__ void choose_sequence(const Problem& problem, int count) {
    const int own = sequence + min(lane(), count - 1),
              queries = first_query(problem, own + 1) - first_query(problem, own);
    const int blocks = lane() < count ? ceil_div(max(queries, 0) * problem.group(), kRows) : 0;
    int index = row_block;
    for (int other = 0; other < count; ++other) {
      const int theirs = __shfl_sync(kAllLanes, blocks, other);
      if (theirs > blocks || (theirs == blocks && other < lane())) index -= theirs;
    }
    const int holder = __ffs(__ballot_sync(kAllLanes, index >= 0 && index < blocks)) - 1;
    sequence += max(holder, 0);
    row_block = holder < 0 ? row_blocks : __shfl_sync(kAllLanes, index, holder);  // a spare block gets no rows
  }
};

// One row of the output or, with splits, of this split's part of it.
template <typename T>
class RowOutput {
 public:
  __device__ __forceinline__ RowOutput(const Problem& problem, int64_t head_index)
      : problem_(problem), part_(head_index * problem.splits + blockIdx.y) {}

  __device__ __forceinline__ void store_weight(float maximum, float total) const {
    if (problem_.splits > 1) problem_.log_weights()[part_] = maximum + __log2f(total);
  }

  __device__ __forceinline__ void store(int value, float2 pair) const {
    const int64_t offset = part_ * problem_.head_size + value;
    if (problem_.splits > 1) {
      *reinterpret_cast<float2*>(problem_.partial + offset) = pair;
    } else {
      *reinterpret_cast<uint32_t*>(problem_.out + offset) = round_pair<T>(pair.x, pair.y);
    }
  }

 private:
  const Problem& problem_;
  const int64_t part_;
};

}  // namespace awq::attention
