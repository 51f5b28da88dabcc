// Stream-K: how a persistent grid divides a matmul whose CTA tiles don't fill its last wave.
//
// A CTA tile's K is a number of rounds. The full waves are dealt out whole. The rounds of the last few CTA tiles are
// laid end to end, and cut into equal shares for the first few blocks, the sharers:
//
//    CTA tiles   |----------- 0 -----------|----------- 1 -----------|----------- 2 -----------|
//    sharers     |      0      |      1        |      2       |      3       |       4         |
//    segments    |    head     |   tail    |hd |     head     | tail | head  |      tail       |
//
// A block whose share holds the end of a CTA tile, a tail, adds up that tile: first its own sums, then those of the
// heads before it, in order. So the result never depends on timing. Every block runs its head first and its tail last,
// and waits only for blocks before it. So none waits for a block that can't start, and the waits are short.
#pragma once

#include <cstdint>

#include "gemm/layout.h"

namespace awq::gemm {

// A block's stretch of one CTA tile's rounds.
struct Segment {
  int tile, first_round, end_round;
  int senders;   // the blocks just before this one that hand it their sums
  bool is_head;  // if so, a later block stores the result
};

// The scratch of one warp of a sharer: a flag with a cache line to itself, then its blocks of sums.
constexpr int kFlagBytes = 128;
AWQ_HOST_DEVICE constexpr int handover_bytes(int sum_blocks) { return kFlagBytes + sum_blocks * kSumBlockBytes; }

struct StreamK {
  // `sharers` is from `shared_tiles` to `shared_rounds()`, and small enough that its product with those is an int.
  StreamK(int tiles = 0, int rounds = 1, int shared_tiles = 0, int sharers = 0)
      : tiles(tiles), rounds(rounds), shared_tiles(shared_tiles), sharers(sharers), by_rounds_(rounds),
        by_sharers_(sharers), by_shared_rounds_(shared_rounds()) {}

  int tiles, rounds, shared_tiles, sharers;

  AWQ_HOST_DEVICE int whole_tiles() const { return tiles - shared_tiles; }
  AWQ_HOST_DEVICE int shared_rounds() const { return shared_tiles * rounds; }
  int scratch_bytes(int warps, int warp_sum_blocks) const { return sharers * warps * handover_bytes(warp_sum_blocks); }

  // What a cost model asks, of the block that ends last.
  int waves(int blocks) const { return ceil_div(whole_tiles(), blocks); }
  int most_rounds(int blocks) const {
    return waves(blocks) * rounds + (sharers ? ceil_div(shared_rounds(), sharers) : 0);
  }
  int most_segments(int blocks) const { return waves(blocks) + (!sharers ? 0 : sharers % shared_tiles ? 2 : 1); }
  int most_senders() const {
    return !sharers ? 0 : sharers % shared_tiles ? ceil_div(sharers, shared_tiles) : sharers / shared_tiles - 1;
  }

  template <typename Visit>
  AWQ_HOST_DEVICE void for_each_segment(int block, int blocks, Visit visit) const {
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int tile = sharers > block ? block - blocks : block; tile < whole_tiles() + sharers; tile += blocks) {
      Segment segment = {tile, 0, rounds, 0, false};
      if (tile < 0 || tile >= whole_tiles()) segment = shared_segment(block, tile < 0);
      if (segment.first_round < segment.end_round) visit(segment);
    }
  }

 private:
  // Either may be empty. With sharers, the whole tiles are full waves, so only a sharer comes to a tail.
  AWQ_HOST_DEVICE Segment shared_segment(int block, bool head) const {
    const int first = block * shared_rounds() / by_sharers_, end = (block + 1) * shared_rounds() / by_sharers_;
    const int tile = (head ? end : first) / by_rounds_, start = tile * rounds;
    const int first_round = first > start ? first - start : 0;
    if (head) return {whole_tiles() + tile, first_round, end - start, 0, true};
    const int first_sender = ((start + 1) * sharers - 1) / by_shared_rounds_;
    return {whole_tiles() + tile, first_round, end < start + rounds ? 0 : rounds, block - first_sender, false};
  }

  Divisor by_rounds_, by_sharers_, by_shared_rounds_;
};

// Calls `visit(work, blocks)` for each way to run the CTA tiles on at most so many blocks. The first shares nothing.
template <typename Visit>
void for_each_stream_k(int tiles, int rounds, int most_blocks, Visit visit) {
  constexpr int kLeastShare = 2;  // rounds
  constexpr int kMostSplits = 16;
  visit(StreamK{tiles, rounds}, tiles < most_blocks ? tiles : most_blocks);
  const int left = tiles % most_blocks;
  if (left == 0 || int64_t(left) * rounds * most_blocks > INT32_MAX / 2) return;
  const auto share_among = [&](int sharers) {
    if (sharers > left * kMostSplits || sharers * kLeastShare > left * rounds) return;
    visit(StreamK{tiles, rounds, left, sharers}, tiles > left ? most_blocks : sharers);
  };
  // Where the shares divide a CTA tile evenly, each block has one segment.
  const int most_splits = most_blocks / left;
  for (int splits = 2; splits < most_splits; splits *= 2) share_among(left * splits);
  if (most_splits > 1) share_among(left * most_splits);
  if (most_blocks % left) share_among(most_blocks);
}

}  // namespace awq::gemm
