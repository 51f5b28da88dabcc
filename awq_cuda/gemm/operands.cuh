// From shared memory to the tensor cores' fragments: weights as A, activations as B.
#pragma once

#include "common/warp.cuh"
#include "gemm/dispatch.cuh"

namespace awq::gemm {

// A lane's words of codes for one half of a subpanel.
template <int kBits>
struct Codes {
  uint32_t words[kBits];
};

template <int kBits>
__device__ __forceinline__ Codes<kBits> load_codes(SharedAddress subpanel, int half, int lane) {
  constexpr Packing kPacking = {kBits, kTileInputs};
  Codes<kBits> codes;
#pragma unroll
  for (int word = 0; word < kBits; ++word) {
    const int run = kPacking.run_of(word);
    if (word % run) continue;
    const SharedAddress from = subpanel + half * kPacking.half_bytes() + kPacking.word_offset(word, lane);
    uint32_t* const to = codes.words + word;
    if (run == 4) {
      const uint4 four = load_shared_uint4(from);
      to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    } else if (run == 2) {
      const uint2 two = load_shared_uint2(from);
      to[0] = two.x, to[1] = two.y;
    } else {
      to[0] = load_shared_word(from);
    }
  }
  return codes;
}

// The scales and zero points of a lane's two rows in one group.
//
// No code is converted. It is masked into a run of evenly spaced floats, and one FMA takes that to its level, q - zero.
// The run may have room for a few neighbouring codes where they lie, and then one shift serves them all.
//
// In fp16 the run is the 10 bits of mantissa from 1024 on. bf16's mantissa has no room for two 4-bit codes, so its run
// starts at 0: the subnormals and the first binade make 8 bits. No bf16 is large enough to take their step of 2^-133 to
// 1, so those levels are 64 times too small, and the scale makes up for it.
template <typename T, int kBits>
class Dequantizer {
 public:
  Dequantizer() = default;

  __device__ __forceinline__ Dequantizer(SharedAddress subpanel, int group_index, int lane) {
    constexpr int kCodeBytes = Packing{kBits, kTileInputs}.code_bytes();
    const uint2 words = load_shared_uint2(subpanel + kCodeBytes + group_index * kGroupScaleBytes + lane / 4 * 8);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t word = row ? words.y : words.x;
      const float scale = __uint_as_float(kBits > 4 ? word & ~kZeroPointMask : word);  // or it is off by 2^-19 at most
      wide_scale_[row] = kIsHalf<T> ? scale : 64 * scale;
      scale_[row] = Pair<T>::round(wide_scale_[row], wide_scale_[row]);
      const Values zero = bit_cast<Values>(__byte_perm(word, kRunStart, kZeroInRunTwice));
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) offset_[row][slot] = offset(zero, slot);
    }
  }

  // A step's fragment of levels, which are exact. Its sums then go through `add_scaled`.
  __device__ __forceinline__ void subtract_zero(uint32_t (&fragment)[4], const Codes<kBits>& codes, int step) const {
#pragma unroll
    for (int r = 0; r < 4; ++r) fragment[r] = bit_cast<uint32_t>(level(codes, 4 * step + r, offset_[r % 2]));
  }

  __device__ __forceinline__ void add_scaled(float (&sums)[4], const float (&unscaled)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(unscaled[i], wide_scale_[i / 2], sums[i]);
  }

  // A step's fragment (q - zero) * scale, rounded to T.
  __device__ __forceinline__ void dequantize(uint32_t (&fragment)[4], const Codes<kBits>& codes, int step) const {
    subtract_zero(fragment, codes, step);
#pragma unroll
    for (int r = 0; r < 4; ++r) fragment[r] = bit_cast<uint32_t>(__hmul2(bit_cast<Values>(fragment[r]), scale_[r % 2]));
  }

 private:
  using Values = typename Pair<T>::Type;
  static constexpr int kMantissaBits = kIsHalf<T> ? 10 : 7, kRunBits = kIsHalf<T> ? 10 : 8;
  static constexpr uint32_t kRunStart = kIsHalf<T> ? 0x64006400 : 0;              // 1024 or 0
  static constexpr uint32_t kFirstFactor = kIsHalf<T> ? 0x3C003C00 : 0x7F007F00;  // 1 or 2^127
  static constexpr uint32_t kZeroInRunTwice = 0x5050;                             // selects bytes
  // The codes that share a shift. Four are half a lane of 2-bit codes, so a fifth would save none.
  static constexpr int kSlots = kRunBits / kBits > 4 ? 4 : kRunBits / kBits;

  static __device__ __forceinline__ uint32_t mask(int size, int place) {
    return 0x00010001u * ((1 << size) - 1) << place;
  }

  // The FMA's two constants, for a slot whose codes count u times. They are spelt in bits, or each turn of a loop would
  // convert them again. In fp16, (1024 + u q) / u + (1024 - 1024 / u) - (1024 + zero) = q - zero.
  static __device__ __forceinline__ Values factor(int slot) {
    return bit_cast<Values>(kFirstFactor - slot * kBits * mask(1, kMantissaBits));
  }
  static __device__ __forceinline__ Values offset(Values zero, int slot) {
    if constexpr (!kIsHalf<T>) return __hmul2(zero, bit_cast<Values>(kFirstFactor | mask(1, 15)));
    if (slot == 0) return __hneg2(zero);
    return __hsub2(bit_cast<Values>(kRunStart - mask(1, kMantissaBits + 1 - slot * kBits)), zero);
  }

  static __device__ __forceinline__ Values level(const Codes<kBits>& codes, int code, const Values (&offsets)[kSlots]) {
    const Piece first = find_piece(kLaneBits, kBits, code, 0);
    const int slot = first.size == kBits ? first.shift / kBits % kSlots : 0;
    uint32_t in_run = kRunStart;
    int next = 0;
#pragma unroll
    for (int bit = 0; bit < kBits; ++bit) {
      if (bit < next) continue;
      const Piece piece = find_piece(kLaneBits, kBits, code, bit);
      const int place = slot * kBits + bit;
      in_run = mask_and_set(codes.words[piece.word] >> (piece.shift - place), mask(piece.size, place), in_run);
      next += piece.size;
    }
    return __hfma2(bit_cast<Values>(in_run), factor(slot), offsets[slot]);
  }

  float wide_scale_[2];
  Values scale_[2], offset_[2][kSlots];
};

constexpr int kChunkSteps = kMinGroup / kStepInputs;  // a chunk of a half lies within one group

// Dequantizes one half of some neighbouring subpanels, where the group is known only at run time. So are the bits, if
// `kBits` is kAny. All lanes take the same branches. It calls `use(first_step)` for each chunk, once that is in `a`.
template <typename T, int kBits, int kSubpanels, typename Use>
__device__ __forceinline__ void dequantize_half(uint32_t (&a)[kSubpanels][kHalfSteps][4], Packing packing,
                                                SharedAddress first_subpanel, int half, int lane, Use use) {
  if constexpr (kBits == kAny) {  // the use stays outside the branches, or it would be compiled for each
    with_bits(packing.bits, [&](auto bits) {
      dequantize_half<T, decltype(bits)::value>(a, packing, first_subpanel, half, lane, [](int) {});
    });
#pragma unroll
    for (int first = 0; first < kHalfSteps; first += kChunkSteps) use(first);
  } else {
    const int first_group = half * packing.groups() / kTileHalves;
    Codes<kBits> codes[kSubpanels];
    Dequantizer<T, kBits> dequantizers[kSubpanels];
#pragma unroll
    for (int s = 0; s < kSubpanels; ++s)
      codes[s] = load_codes<kBits>(first_subpanel + s * packing.subpanel_bytes(), half, lane);
#pragma unroll
    for (int first = 0; first < kHalfSteps; first += kChunkSteps) {
#pragma unroll
      for (int s = 0; s < kSubpanels; ++s) {
        if (first == 0 || packing.group == kMinGroup) {
          dequantizers[s] = {first_subpanel + s * packing.subpanel_bytes(), first_group + first / kChunkSteps, lane};
        }
#pragma unroll
        for (int step = first; step < first + kChunkSteps; ++step)
          dequantizers[s].dequantize(a[s][step], codes[s], step);
      }
      use(first);
    }
  }
}

// Where one of a token's vectors lies within an x tile.
__device__ __forceinline__ int swizzled_offset(int token, int vector) {
  return token * kSwizzleBytes + (vector ^ token % 8) * kVectorBytes;
}

constexpr int kMatrixSteps = 2;  // the steps that one ldmatrix brings

// The B fragments of one block of tokens, for `first_step` of an x tile and the next.
__device__ __forceinline__ void load_activations(uint32_t (&fragments)[2 * kMatrixSteps], SharedAddress x_tile,
                                                 int block, int first_step, int lane) {
  load_matrices(fragments,
                x_tile + block * kBlockTokens * kSwizzleBytes + swizzled_offset(lane % 8, 2 * first_step + lane / 8));
}

}  // namespace awq::gemm
