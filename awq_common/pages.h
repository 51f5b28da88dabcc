// A paged cache. A sequence's slots are then virtual, and a table says where each page of them lies:
//
//   virtual slots   | 0 ... 63 | 64 ... 127 | 128 ... 191 | 192 ... 255 |     key_starts = [0, 128]
//   pages           |    7     |      2     |      7      |      0      |     two sequences that share page 7
//
// awq/ops/kv_cache.py has the same size.
#pragma once

namespace awq {

constexpr int kPageSlots = 64;  // one tile of keys in Hopper's attention

}  // namespace awq
