// The kernel for a few tokens, where the aim is to keep up with the memory bus.
//
// Codes are never converted to floats. They meet the activations' digits (digits.h) in byte dot products, which are
// exact, and only each block's total is scaled and added in fp32.
#pragma once

#include "common/threads.h"
#include "gemm/digits.h"
#include "gemm/output.h"
#include "gemm/tiling.h"

namespace awq {
namespace {

constexpr int kDecodeStreams = 4;  // distant panels at a time: a core fetches several runs of memory faster than one
constexpr int64_t kDecodePrefetchBytes = 1024;    // how far ahead of its use each is asked for
constexpr int64_t kDecodeTaskBytes = 1024 << 10;  // long enough that starting its streams cold doesn't show

template <class Isa, int Bits>
struct Decode {
    using Floats = typename Isa::Floats;
    using Words = typename Isa::Words;
    using Dots = typename Isa::Dots;
    static constexpr int kVectors = kPanel / Isa::kLanes;
    // A whole byte is too large for some dot products, so it is taken as two nibbles.
    static constexpr int kPartBits = Bits == 8 ? 4 : Bits;
    static constexpr int kRunQuads = Isa::kShortDots && kPartBits > 4 ? kChunkQuads >> (kPartBits - 4) : kChunkQuads;

    // Adds the products of the quads from `Quad` to the end of its run, with their codes' bits from `Place` up.
    template <int Digits, int Quad, int Place>
    static AWQ_INLINE void add_quads(const int32_t* codes, const int8_t (&digits)[kMaxDigits][kChunk],
                                     Dots (&dots)[Digits][kVectors]) {
        AWQ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
            const int32_t* words = codes + v * Isa::kLanes;
            Words bytes;
            if constexpr (kPartBits == Bits) {
                bytes = load_quad<Isa, Bits, Quad>(words);
            } else {
                bytes = load_quad<Isa, kPartBits, 2 * Quad + Place / kPartBits>(words);
            }
            AWQ_UNROLL
            for (int d = 0; d < Digits; ++d) {
                dots[d][v] = Isa::dot(dots[d][v], bytes, Isa::splat_bytes(&digits[d][Quad * kQuad]));
                AWQ_PIN(dots[d][v]);
            }
        }
        if constexpr ((Quad + 1) % kRunQuads != 0) add_quads<Digits, Quad + 1, Place>(codes, digits, dots);
    }

    // Adds one chunk's sums of code * (d0 + 256 d1) to `low`, and of code * d2 to `high`, a run at a time.
    template <int Digits, int Quad = 0, int Place = 0>
    static AWQ_INLINE void add_chunk(const int32_t* codes, const int8_t (&digits)[kMaxDigits][kChunk],
                                     Words (&low)[kVectors], Words (&high)[kVectors]) {
        Dots dots[Digits][kVectors] = {};
        add_quads<Digits, Quad, Place>(codes, digits, dots);
        AWQ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
            low[v] = Isa::add_dots(Isa::add_dots(low[v], dots[0][v], Place), dots[1][v], kDigitBits + Place);
            if constexpr (Digits == 3) high[v] = Isa::add_dots(high[v], dots[2][v], Place);
        }
        if constexpr (Quad + kRunQuads < kChunkQuads) {
            add_chunk<Digits, Quad + kRunQuads, Place>(codes, digits, low, high);
        } else if constexpr (Place + kPartBits < Bits) {
            add_chunk<Digits, 0, Place + kPartBits>(codes, digits, low, high);
        }
    }

    template <int Digits>
    static AWQ_INLINE void add_term(const int32_t* panel, const Term& term, Floats (&sums)[kVectors]) {
        Words low[kVectors] = {}, high[kVectors] = {};
        prefetch(panel + term.scales_at, kDecodePrefetchBytes);
        for (int chunk = 0; chunk < term.chunks; ++chunk) {
            const int32_t* codes = panel + term.codes_at + chunk * Bits * kPanel;
            AWQ_UNROLL
            for (int line = 0; line < Bits; ++line) prefetch(codes + line * kPanel, kDecodePrefetchBytes);
            add_chunk<Digits>(codes, term.digits[chunk], low, high);
        }
        AWQ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
            // The zero point comes off each part before they are joined, or an outlier's would swallow the rest.
            const int32_t* scales = panel + term.scales_at + v * Isa::kLanes;
            const Floats zero_points = load_zero_points<Isa>(scales);
            Floats total = Isa::fnma(zero_points, Isa::splat(term.low_sum), Isa::to_floats(low[v]));
            if constexpr (Digits == 3) {
                const Floats top = Isa::fnma(zero_points, Isa::splat(term.high_sum), Isa::to_floats(high[v]));
                total = Isa::fma(top, Isa::splat(1 << 2 * kDigitBits), total);
            }
            sums[v] = Isa::fma(Isa::mul(total, load_scales<Isa>(scales)), Isa::splat(term.scale), sums[v]);
        }
    }

    // One token times `count` panels that lie `stride` words apart, to `out` [kDecodeStreams, kPanel].
    static AWQ_NOINLINE void multiply(const int32_t* panel, int64_t stride, int count, const Term* term,
                                      const Term* end, float* out) {
        Floats sums[kDecodeStreams][kVectors] = {};
        for (; term != end; ++term) {
            for (int stream = 0; stream < count; ++stream) {
                if (term->digit_count == 2) {
                    add_term<2>(panel + stream * stride, *term, sums[stream]);
                } else {
                    add_term<3>(panel + stream * stride, *term, sums[stream]);
                }
            }
        }
        std::memcpy(out, sums, sizeof(sums));
    }
};

inline int64_t count_decode_tasks(const Matmul& m, const Layout& layout, int threads) {
    const int64_t bytes = m.tokens * layout.panels * layout.panel_words * int64_t{sizeof(int32_t)};
    if (threads == 1 || bytes < kMinThreadedBytes) return 1;
    return lesser(layout.panels, threads * greater(1, bytes / kDecodeTaskBytes / threads));
}

// Takes up to Isa::kDecodeTokens tokens. Returns false, with nothing written, if it can't take these.
template <class Isa>
bool decode(const Matmul& m, int threads) {
    const Layout layout(m);
    const Scratch<float> x(layout.padded_inputs);
    const Scratch<Term> terms(m.tokens * term_capacity(layout));
    if (!x || !terms) return false;

    Term* bounds[Isa::kDecodeTokens + 1] = {terms.data()};  // token t has those from bounds[t] to bounds[t + 1]
    for (int64_t token = 0; token < m.tokens; ++token) {
        read_floats(m.dtype, m.x, token * m.inputs, m.inputs, layout.padded_inputs, x.data());
        bounds[token + 1] = split_into_terms(x.data(), m, layout, bounds[token]);
        if (!bounds[token + 1]) return false;
    }

    const auto multiply =
        with_bits(m.bits, [](auto bits) { return &Decode<Isa, decltype(bits)::value>::multiply; });
    const int64_t tasks = count_decode_tasks(m, layout, threads);
    parallel_for(tasks, threads, [&](int64_t task, int) {
        const int64_t first = layout.panels * task / tasks, end = layout.panels * (task + 1) / tasks;
        const int64_t run = ceil_div(end - first, kDecodeStreams);  // panels in each stream
        for (int64_t panel = first; panel < first + run; ++panel) {
            const int count = static_cast<int>(ceil_div(end - panel, run));
            for (int64_t token = 0; token < m.tokens; ++token) {
                float sums[kDecodeStreams][kPanel];
                multiply(m.weight + panel * layout.panel_words, run * layout.panel_words, count, bounds[token],
                         bounds[token + 1], sums[0]);
                for (int stream = 0; stream < count; ++stream) {
                    write_outputs<kPanel>(m, token, (panel + stream * run) * kPanel, kPanel, sums[stream]);
                }
            }
        }
    });
    return true;
}

}  // namespace
}  // namespace awq
