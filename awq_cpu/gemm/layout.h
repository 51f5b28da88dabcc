// The packed weight, as awq/ops/w4a16/cpu.py writes it. It is the same for every instruction set.
//
// It is int32 [panels, groups, 1 + lines of codes, 16]. A panel is 16 outputs, and a line, 64 bytes, holds one word
// for each. So a panel is read front to back, and each lane of a vector keeps to one output: no sum crosses lanes.
//
//                               output 0     output 1    ...    output 15
//                            +------------+------------+-----+------------+
//   panel 0   group 0  line  | scale|zero | scale|zero | ... | scale|zero |
//                      line  |   codes    |   codes    | ... |   codes    |
//                      line  |   codes    |   codes    | ... |   codes    |
//                       ...  +------------+------------+-----+------------+
//             group 1  line  | scale|zero | ...
//
//   scale|zero   an fp32 scale. A 16-bit scale leaves its low byte free for the zero point.
//   codes        a chunk of 32 inputs takes `bits` lines. It is eight quads of neighbouring inputs. A quad has one code
//                in each byte of a word, where awq_common/code_lanes.h puts it, so a shift and a mask give four bytes.
//
// Outputs are padded to a whole panel, and a per-channel weight's inputs to a whole chunk.
#pragma once

#include "../../awq_common/code_lanes.h"
#include "common/compiler.h"
#include "kernels.h"

namespace awq {
namespace {

constexpr int kPanel = 16;  // outputs, and so words in a line
constexpr int kQuad = 4;    // inputs whose codes lie side by side in a word
constexpr int kChunk = 32;  // inputs; every group is a whole number of chunks
constexpr int kChunkQuads = kChunk / kQuad;
constexpr int kLaneBits = 8;
constexpr int32_t kEachByte = 0x01010101;
constexpr int32_t kZeroPointMask = 0xFF;

struct Layout {
    explicit Layout(const Matmul& m)
        : panels(ceil_div(m.outputs, kPanel)),
          groups(m.inputs / m.group_size),
          group_chunks(ceil_div(m.group_size, kChunk)),
          chunk_words(m.bits * kPanel),
          group_words(kPanel + group_chunks * chunk_words),
          panel_words(groups * group_words),
          padded_inputs(groups * group_chunks * kChunk) {}

    // Offsets within a panel, in words.
    int64_t scales_at(int64_t group) const { return group * group_words; }
    int64_t codes_at(int64_t group, int64_t chunk) const { return scales_at(group) + kPanel + chunk * chunk_words; }

    int64_t panels;
    int64_t groups;
    int64_t group_chunks;
    int64_t chunk_words;
    int64_t group_words;
    int64_t panel_words;
    int64_t padded_inputs;
};

// The codes of one of a chunk's quads, one in each byte. Their bits below `Place` are left out.
template <class Isa, int Bits, int Quad, int Place = 0>
AWQ_INLINE typename Isa::Words load_quad(const int32_t* chunk) {
    constexpr Piece kPiece = find_piece(kLaneBits, Bits, Quad, Place);
    constexpr int32_t kMask = static_cast<int32_t>(uint32_t{kEachByte} * ((1u << kPiece.size) - 1) << Place);
    const auto bytes = Isa::mask(Isa::shift_right(Isa::load(chunk + kPiece.word * kPanel), kPiece.shift - Place), kMask);
    if constexpr (Place + kPiece.size == Bits) {
        return bytes;
    } else {
        return Isa::join(bytes, load_quad<Isa, Bits, Quad, Place + kPiece.size>(chunk));
    }
}

template <class Isa>
AWQ_INLINE typename Isa::Floats load_scales(const int32_t* words) {
    return Isa::as_floats(Isa::mask(Isa::load(words), ~kZeroPointMask));
}

template <class Isa>
AWQ_INLINE typename Isa::Floats load_zero_points(const int32_t* words) {
    return Isa::to_floats(Isa::mask(Isa::load(words), kZeroPointMask));
}

}  // namespace
}  // namespace awq
