// What the two attention kernels have in common: their grid, and how results leave them.
#pragma once

#include "attention/softmax.cuh"
#include "common/launch.cuh"

namespace awq::attention {

struct Kernel {
  int rows;  // of a block
  int piece_keys;
  int split_blocks_per_sm;  // what dividing the keys should bring the grid to; 0 if it can't divide them
  cudaError_t (*launch)(const Problem&, dim3 grid, int row_blocks, const Device&, cudaStream_t);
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

// The grid's x is [block of rows][key head], and its y the split.
struct Place {
  // For few rows, every sequence has `row_blocks` blocks.
  __device__ __forceinline__ Place(const Problem& problem, int row_blocks)
      : key_head(blockIdx.x % problem.key_heads), row_block(blockIdx.x / problem.key_heads % row_blocks),
        sequence(blockIdx.x / problem.key_heads / row_blocks), row_blocks(row_blocks) {}

  // For many, each has what it needs, and a block searches for its own.
  template <bool kFewRows, int kRows>
  static __device__ __forceinline__ Place of(const Problem& problem, int row_blocks) {
    Place place(problem, row_blocks);
    if constexpr (!kFewRows) {
      const int index = place.row_block;
      for (int end = problem.sequences; end - place.sequence > 1;) {
        const int middle = (place.sequence + end) / 2;
        const int first_query = min(max(problem.query_starts[middle], 0), problem.tokens);
        const int first = first_row_block(first_query, middle, problem.group(), kRows);
        if (first <= index) {
          place.sequence = middle, place.row_block = index - first;
        } else {
          end = middle;
        }
      }
    }
    return place;
  }

  // Calls `visit(first_row)` for this block's rows. The last ones see the most keys, so they go first.
  template <int kRows, typename Visit>
  __device__ __forceinline__ void for_own_rows(int rows, Visit visit) const {
#pragma unroll 1
    for (int block = ceil_div(rows, kRows) - 1 - row_block; block >= 0; block -= row_blocks) visit(block * kRows);
  }

  int key_head, row_block, sequence, row_blocks;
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
