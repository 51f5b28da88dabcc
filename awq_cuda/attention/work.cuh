// Which queries a block has, and which keys they see.
//
// The query heads that share a key head are interleaved into one matrix, so they share each read of the keys:
// row r is query r / group in head r % group.
#pragma once

#include "attention/attention.h"
#include "common/warp.cuh"

namespace awq::attention {

struct KeyRange {
  int first, end;
};

struct BlockKeys {
  KeyRange needed;       // by any of a block's rows, within its split
  KeyRange seen_by_all;  // needs no mask

  __device__ __forceinline__ bool partly_hidden(int first, int count) const {
    return first < seen_by_all.first || first + count > seen_by_all.end;
  }
};

class Sequence {
 public:
  // Whatever the index tensors hold, the ranges stay inside q and the cache.
  __device__ __forceinline__ Sequence(const Problem& problem, int index, int key_head)
      : problem_(problem), key_head_(key_head) {
    const auto read = [](const int* from, int most) {
      return min(max(*const_cast<const volatile int*>(from), 0), most);
    };
    first_query_ = read(problem.query_starts + index, problem.tokens);
    queries_ = max(read(problem.query_starts + index + 1, problem.tokens) - first_query_, 0);
    first_slot_ = read(problem.key_starts + index, problem.virtual_slots());
    if (problem.pages) first_slot_ -= first_slot_ % kPageSlots;
    keys_ = read(problem.key_lengths + index, problem.virtual_slots() - first_slot_);
  }

  __device__ __forceinline__ void set_key_head(int key_head) { key_head_ = key_head; }
  __device__ __forceinline__ int key_head() const { return key_head_; }
  __device__ __forceinline__ int keys() const { return keys_; }
  __device__ __forceinline__ int rows() const { return queries_ * problem_.group(); }

  // The place of a row among all tokens' heads.
  __device__ __forceinline__ int64_t head_index(int row) const {
    const int group = problem_.group();
    return int64_t(first_query_ + row / group) * problem_.heads + key_head_ * group + row % group;
  }

  __device__ __forceinline__ KeyRange visible(int row) const {
    const int position = keys_ - queries_ + row / problem_.group(), window = problem_.window;
    const int end = problem_.causal ? position + 1 : window ? position + window : keys_;
    return {window ? max(position - window + 1, 0) : 0, min(end, keys_)};
  }

  // Splits are equal parts, each of whole pieces. In a paged cache they start with a page, or divide one evenly.
  __device__ __forceinline__ BlockKeys keys_of(int first_row, int most_rows, int piece_keys) const {
    const KeyRange first = visible(first_row), last = visible(min(first_row + most_rows, rows()) - 1);
    const int origin = first.first - (problem_.pages ? first.first % kPageSlots : 0);
    const int length = ceil_div(max(last.end - origin, 0), problem_.splits * piece_keys) * piece_keys;
    const int start = origin + blockIdx.y * length;
    return {{start, min(start + length, last.end)}, {last.first, first.end}};
  }

  // Where one of the sequence's keys lies. A guess is made before the previous kernel has ended, so it passes by L1,
  // which would keep what it read.
  template <bool kGuess = false>
  __device__ __forceinline__ int slot_of(int key) const {
    const uint32_t slot = first_slot_ + key;
    if (!problem_.pages) return slot;
    const int* entry = problem_.pages + slot / kPageSlots;
    const int page = kGuess ? *const_cast<const volatile int*>(entry) : *entry;
    return min(max(page, 0), problem_.cache_slots / kPageSlots - 1) * kPageSlots + slot % kPageSlots;
  }

  // Brings a key's entry of the page table to L1. On a guess, that runs beside the reads that will confirm it.
  __device__ __forceinline__ void fetch_page_of(int key) const {
    if (!problem_.pages || key >= keys_) return;
    prefetch_to_l1(problem_.pages + (first_slot_ + key) / kPageSlots);
  }

 private:
  const Problem& problem_;
  int key_head_, first_query_, queries_, first_slot_, keys_;
};

}  // namespace awq::attention
