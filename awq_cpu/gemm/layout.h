// The packed weight, as awq/ops/w4a16/cpu.py writes it. It is the same for every instruction set.
//
// It is int32 [panels, groups, 1 + lines of codes, 16]. A panel is 16 outputs, and a line, 64 bytes, holds one word
// for each. So a panel is read front to back, and each lane of a vector keeps to one output: no sum crosses lanes.
//
//                               output 0     output 1    ...    output 15
//                            +------------+------------+-----+------------+
//   panel 0   group 0  line  | scale|zero | scale|zero | ... | scale|zero |
//                      line  | inputs 0-7 | inputs 0-7 | ... | inputs 0-7 |
//                      line  |    8-15    |    8-15    | ... |    8-15    |
//                       ...  +------------+------------+-----+------------+
//             group 1  line  | scale|zero | ...
//
//   scale|zero   an fp32 scale. A 16-bit scale leaves its low 4 bits free for the zero point.
//   inputs 0-7   eight codes. From the lowest nibble up they are inputs 0 4 1 5 2 6 3 7, so one mask gives four bytes.
//
// Outputs are padded to a whole panel, and a per-channel weight's inputs to a whole chunk.
#pragma once

#include "common/compiler.h"
#include "kernels.h"

namespace awq {
namespace {

constexpr int kPanel = 16;      // outputs, and so words in a line
constexpr int kLineInputs = 8;  // codes in a word
constexpr int kQuad = 4;        // those in its low nibbles, or in its high ones
constexpr int kChunk = 32;      // inputs; every group is a whole number of chunks
constexpr int kChunkLines = kChunk / kLineInputs;
constexpr int kChunkWords = kChunkLines * kPanel;
constexpr int kCodeBits = 4;
constexpr int32_t kCodeMask = (1 << kCodeBits) - 1;

constexpr int64_t kStreamPrefetchBytes = 4096;  // how far ahead of its use a panel is asked for

// Where in its word the code of a line's input is.
constexpr int code_shift(int input) { return input % kQuad * 8 + input / kQuad * kCodeBits; }

struct Layout {
    explicit Layout(const Matmul& m)
        : panels(ceil_div(m.outputs, kPanel)),
          groups(m.inputs / m.group_size),
          group_chunks(ceil_div(m.group_size, kChunk)),
          group_words(kPanel + group_chunks * kChunkWords),
          panel_words(groups * group_words),
          padded_inputs(groups * group_chunks * kChunk) {}

    // Offsets within a panel, in words.
    int64_t scales_at(int64_t group) const { return group * group_words; }
    int64_t codes_at(int64_t group, int64_t chunk) const { return scales_at(group) + kPanel + chunk * kChunkWords; }

    int64_t panels;
    int64_t groups;
    int64_t group_chunks;
    int64_t group_words;
    int64_t panel_words;
    int64_t padded_inputs;
};

// The codes of a line's first or second four inputs, one in each byte.
template <class Isa>
AWQ_INLINE typename Isa::Words load_code_bytes(const int32_t* words, int half) {
    constexpr int32_t kNibbles = 0x0F0F0F0F;
    return Isa::mask(Isa::shift_right(Isa::load(words), half * kCodeBits), kNibbles);
}

template <class Isa>
AWQ_INLINE typename Isa::Floats load_scales(const int32_t* words) {
    return Isa::as_floats(Isa::mask(Isa::load(words), ~kCodeMask));
}

template <class Isa>
AWQ_INLINE typename Isa::Floats load_zero_points(const int32_t* words) {
    return Isa::to_floats(Isa::mask(Isa::load(words), kCodeMask));
}

}  // namespace
}  // namespace awq
