// How codes of any width share the lanes of a word, in the CPU's layout and in the GPU's.
//
// A lane is 8 bits on a CPU and 16 on a GPU, and an instruction treats all lanes of a word alike. A lane of L bits in
// each of `bits` words holds L codes. As many as fit lie whole in each, from its lowest bit up, so that a shift and a
// mask give one. The spare bits above them, read from word to word, make the last few codes. For 3 bits on a CPU:
//
//              word 0             word 1             word 2
//    bit    7 6 5 4 3 2 1 0    7 6 5 4 3 2 1 0    7 6 5 4 3 2 1 0
//    code   6 6 1 1 1 0 0 0    7 6 3 3 3 2 2 2    7 7 5 5 5 4 4 4
//
// awq/ops/w4a16/lanes.py writes them.
#pragma once

#include <cstdint>

#include "host_device.h"

namespace awq {
namespace {

// A run of `size` bits that starts at bit `shift` of a word's lanes.
struct Piece {
    int word, shift, size;
};

// Where the bits of a code lie, from its bit `place` on. If the piece ends before the code does, ask again.
AWQ_HOST_DEVICE constexpr Piece find_piece(int lane_bits, int bits, int code, int place) {
    const int whole = lane_bits / bits, spare = lane_bits % bits;
    if (spare == 0 || code < whole * bits) return {code / whole, code % whole * bits + place, bits - place};
    const int start = (code - whole * bits) * bits + place, room = spare - start % spare;
    return {start / spare, lane_bits - room, room < bits - place ? room : bits - place};
}

AWQ_HOST_DEVICE constexpr bool has_kernels(int64_t bits) { return bits >= 2 && bits <= 8 && bits != 7; }

template <int kBits>
struct Width {
    static constexpr int value = kBits;
};

// Calls `function` with the Width of `bits`, which `has_kernels`.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // the function runs wherever its caller does
#endif
template <class Integer, class Function>
AWQ_HOST_DEVICE constexpr auto with_bits(Integer bits, Function function) {
    switch (bits) {
        case 2: return function(Width<2>{});
        case 3: return function(Width<3>{});
        case 5: return function(Width<5>{});
        case 6: return function(Width<6>{});
        case 8: return function(Width<8>{});
        default: return function(Width<4>{});
    }
}

}  // namespace
}  // namespace awq
