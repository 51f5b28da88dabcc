// The inner loops of the integer matmul: byte dot products of weights' and tokens' codes, into exact int32 sums.
#pragma once

#include "gemm/layout.h"

namespace awq {
namespace {

// The weights have 4 bits, so a line holds two quads.
constexpr int kIntegerBits = 4;
constexpr int kMaxCode = (1 << kIntegerBits) - 1;
constexpr int kChunkLines = kIntegerBits;
constexpr int kLineInputs = kChunk / kChunkLines;
constexpr int64_t kStreamPrefetchBytes = 4096;  // how far ahead of its use a panel is asked for

template <class Isa>
AWQ_INLINE typename Isa::Words load_code_bytes(const int32_t* line, int half) {
    return half ? load_quad<Isa, kIntegerBits, 1>(line) : load_quad<Isa, kIntegerBits, 0>(line);
}

// A run is the inputs whose products are summed as dots, before those are widened to int32. A short dot takes one
// pair from each four inputs, and must stay within int16 for any weight.
constexpr int kShortDotLimit = INT16_MAX / kMaxCode;  // for the sum of its positive inputs, and of its negative ones
constexpr int64_t run_for_any(int64_t bits) { return kShortDotLimit / (kChunk / 2 << (bits - 1)) * kChunk; }
constexpr int kUsualRun = 128;  // holds for nearly every 8-bit token, since the transform spreads its values

// Whether `kUsualRun` is safe for these codes, which are a whole number of such runs.
inline bool fits_usual_run(const int8_t* codes, int64_t count) {
    constexpr uint32_t kLowBits = 0x01010101, kEvenBytes = 0x00FF00FF;
    // Adds each two neighbouring bytes, into the word's halves: one for each dot.
    const auto add_pairs = [](uint32_t bytes) { return (bytes & kEvenBytes) + (bytes >> 8 & kEvenBytes); };
    for (const int8_t* end = codes + count; codes != end; codes += kUsualRun) {
        uint32_t up = 0, down = 0;
        AWQ_VECTORIZE
        for (int i = 0; i < kUsualRun; i += kQuad) {
            const uint32_t word = load_word(codes + i), signs = word >> 7 & kLowBits, negative = signs * 0xFF;
            up += add_pairs(word & ~negative);
            down += add_pairs((~word & negative) + signs);
        }
        if (greater(greater(up & 0xFFFF, up >> 16), greater(down & 0xFFFF, down >> 16)) > kShortDotLimit) return false;
    }
    return true;
}

template <class Isa>
struct IntegerProducts {
    using Words = typename Isa::Words;
    using Dots = typename Isa::Dots;
    static constexpr int kRows = Isa::kTileTokens * sizeof(Words) / sizeof(Dots);  // as many as fill the registers
    static constexpr int kWidth = Isa::kTilePanels * kPanel;  // outputs in a tile
    static constexpr int kVectors = kWidth / Isa::kLanes;
    static constexpr int kPanelVectors = kPanel / Isa::kLanes;

    // Spreads one panel's codes over bytes, as words [depth / 4, kWidth] of four inputs each.
    static AWQ_NOINLINE void unpack(const int32_t* lines, int64_t depth, int64_t prefetch_bytes, int32_t* quads) {
        for (const int32_t* end = lines + depth / kLineInputs * kPanel; lines != end; lines += kPanel) {
            prefetch(lines, prefetch_bytes);
            AWQ_UNROLL
            for (int half = 0; half < 2; ++half, quads += kWidth) {
                AWQ_UNROLL
                for (int lane = 0; lane < kPanel; lane += Isa::kLanes) {
                    Isa::store(quads + lane, load_code_bytes<Isa>(lines + lane, half));
                }
            }
        }
    }

    // sums [kRows, kWidth] += x [kRows, depth] * quads. Dots are widened after every `run` inputs.
    static AWQ_NOINLINE void add_tile(const int8_t* x, int64_t stride, const int32_t* quads, int64_t depth, int64_t run,
                                      int32_t* sums) {
        for (; depth > 0; depth -= run) {
            Dots dots[kRows][kVectors] = {};
            for (int64_t left = lesser(run, depth); left > 0; left -= kLineInputs) {
                AWQ_UNROLL
                for (int half = 0; half < 2; ++half, x += kQuad, quads += kWidth) {
                    AWQ_UNROLL
                    for (int row = 0; row < kRows; ++row) {
                        const Words inputs = Isa::splat_bytes(x + row * stride);
                        AWQ_UNROLL
                        for (int v = 0; v < kVectors; ++v) {
                            dots[row][v] = Isa::dot(dots[row][v], Isa::load(quads + v * Isa::kLanes), inputs);
                            AWQ_PIN(dots[row][v]);
                        }
                    }
                }
            }
            AWQ_UNROLL
            for (int row = 0; row < kRows; ++row) {
                AWQ_UNROLL
                for (int v = 0; v < kVectors; ++v) {
                    int32_t* const sum = sums + row * kWidth + v * Isa::kLanes;
                    Isa::store(sum, Isa::add_dots(Isa::load(sum), dots[row][v], 0));
                }
            }
        }
    }

    // sums [kPanel] += x [depth] * lines, straight from the packed weight.
    static AWQ_NOINLINE void add_token(const int8_t* x, const int32_t* lines, int64_t depth, int64_t run,
                                       int32_t* sums) {
        Words totals[kPanelVectors];
        AWQ_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) totals[v] = Isa::load(sums + v * Isa::kLanes);
        for (; depth > 0; depth -= run) {
            Dots dots[2][kPanelVectors] = {};  // two chains hide a dot's latency
            for (int64_t left = lesser(run, depth); left > 0; left -= kChunk) {
                AWQ_UNROLL
                for (int line = 0; line < kChunkLines; ++line, lines += kPanel) {
                    prefetch(lines, kStreamPrefetchBytes);
                    AWQ_UNROLL
                    for (int half = 0; half < 2; ++half, x += kQuad) {
                        AWQ_UNROLL
                        for (int v = 0; v < kPanelVectors; ++v) {
                            const Words codes = load_code_bytes<Isa>(lines + v * Isa::kLanes, half);
                            dots[half][v] = Isa::dot(dots[half][v], codes, Isa::splat_bytes(x));
                            AWQ_PIN(dots[half][v]);
                        }
                    }
                }
            }
            AWQ_UNROLL
            for (int v = 0; v < kPanelVectors; ++v) {
                totals[v] = Isa::add_dots(Isa::add_dots(totals[v], dots[0][v], 0), dots[1][v], 0);
            }
        }
        AWQ_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) Isa::store(sums + v * Isa::kLanes, totals[v]);
    }
};

}  // namespace
}  // namespace awq
