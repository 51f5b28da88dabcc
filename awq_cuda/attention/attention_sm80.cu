// Fused attention on mma.sync, for every card from Turing on.
//
// A block has some rows of one key head of one sequence. Tiles of keys and of values, the pieces, take turns in the
// stages of a cp.async pipeline. For prefill the warps divide the rows. For decode there are few rows, so the warps
// divide each piece's keys.
#include "attention/fragments.cuh"
#include "attention/kernel.cuh"

namespace awq::attention {
namespace {

constexpr int kMinStages = 2;

// What one warp has found for one row.
template <int kHeadSize>
struct alignas(kVectorBytes) Finding {
  float weighted[kHeadSize], maximum, total;
};

// `kHeadSize` is the next size up from the problem's; the difference is filled with zeros.
template <int kHeadSize_, int kBits_, bool kDecode_, int kWarps_ = 4>
struct Shape {
  static constexpr int kWarps = kWarps_, kThreads = kWarps * kWarpSize;
  static constexpr int kHeadSize = kHeadSize_, kBits = kBits_;
  static constexpr bool kDecode = kDecode_;
  static constexpr int kWarpTiles = kDecode || kHeadSize > 128 ? 1 : 2;
  static constexpr int kRows = (kDecode ? 1 : kWarps) * kWarpTiles * kTileRows;

  // Rows are padded against bank conflicts, and a quantized row's grid lies in its padding.
  static constexpr int kQueryBytes = kHeadSize * kValueBytes + kVectorBytes;
  static constexpr int kGridOffset = kHeadSize * kBits / 8, kKeyBytes = kGridOffset + kVectorBytes;
  static constexpr int kStagesOffset = kRows * kQueryBytes;

  // These depend on how much shared memory the code may count on.
  static constexpr AWQ_HOST_DEVICE int piece_keys(int limit) {
    if (kDecode) return kWarps * (kGridOffset > 128 || kWarps > 4 ? 1 : 2) * kStepDepth;
    const int fitting = (limit - kStagesOffset) / kKeyBytes / kMinStages;
    return fitting >= 64 ? 64 : fitting >= 32 ? 32 : 16;
  }
  static constexpr AWQ_HOST_DEVICE int stages(int limit) {
    const int fitting = (limit - kStagesOffset) / kKeyBytes / piece_keys(limit), most = kDecode ? 6 : 4;
    return fitting < most ? fitting : most;
  }
  static constexpr AWQ_HOST_DEVICE int shared_bytes(int limit) {
    const int with_stages = kStagesOffset + stages(limit) * piece_keys(limit) * kKeyBytes;
    const int findings = kDecode ? sizeof(Finding<kHeadSize>) * kWarps * kTileRows : 0;
    return with_stages > findings ? with_stages : findings;
  }
  static constexpr AWQ_HOST_DEVICE bool fits(int limit) {
    return stages(limit) >= kMinStages && shared_bytes(limit) <= limit;
  }
};

extern __shared__ __align__(128) char attention_shared[];

template <typename T, typename S, int kSharedLimit>
class Block {
 public:
  __device__ __forceinline__ Block(const Problem& problem, const Sequence& sequence, int first_row)
      : problem_(problem), sequence_(sequence), first_row_(first_row),
        rows_(min(S::kRows, sequence.rows() - first_row)), queries_(shared_address(attention_shared)),
        stages_(queries_ + S::kStagesOffset), keys_(sequence.keys_of(first_row, S::kRows, kPieceKeys)) {}

  __device__ __forceinline__ void fetch_first_page() const { sequence_.fetch_page_of(keys_.needed.first); }

  // Brings the pipeline's first pieces as far as L2, from each cache in which they lie end to end. A thread takes a
  // page.
  __device__ __forceinline__ void prefetch_keys() const {
    const int key = keys_.needed.first + threadIdx.x * kPageSlots;
    const int keys = min(min(keys_.needed.end, keys_.needed.first + kStages / 2 * kPieceKeys) - key, kPageSlots);
    if (keys <= 0) return;
    const int slot = sequence_.template slot_of<true>(key);
    const auto fetch = [&](const Cache& cache, int units) {
      const uintptr_t first = reinterpret_cast<uintptr_t>(cache.at(slot, sequence_.key_head()));
      const uintptr_t start = round_up<uintptr_t>(first, kVectorBytes);
      const int bytes = (keys * units * kValueBytes - int(start - first)) / kVectorBytes * kVectorBytes;
      if (cache.slot_stride == units && bytes > 0) prefetch_bulk(reinterpret_cast<const void*>(start), bytes);
    };
    fetch(problem_.keys, problem_.head_size / kFields), fetch(problem_.values, problem_.head_size / kFields);
    if (S::kBits < 16) fetch(problem_.key_grids, 2), fetch(problem_.value_grids, 2);
  }

  __device__ __forceinline__ void run() {
    copy_queries();
#pragma unroll
    for (int piece = 0; piece < kStages - 1; ++piece)
      copy_piece(piece, keys_.needed.first, stages_ + piece * kPieceBytes);

#pragma unroll 1
    for (int key = keys_.needed.first; key < keys_.needed.end; key += kPieceKeys) {
      float scores[S::kWarpTiles][kKeyBlocks][4] = {};
      score(scores, next_piece(0, key));
      const SharedAddress values = next_piece(1, key);
      if (problem_.softcap > 0) {
#pragma unroll
        for (auto& tile : scores) cap(tile, problem_.scale / problem_.softcap);
      }
      if (keys_.partly_hidden(key, kPieceKeys)) hide_unseen(scores, key);
      uint32_t weights[S::kWarpTiles][kKeyBlocks / 2][4] = {};
#pragma unroll
      for (int t = 0; t < S::kWarpTiles; ++t) {
        tiles_[t].template weigh<T>(weights[t], scores[t], score_to_log2(problem_),
                                    S::kDecode && rows_ <= kTileRows / 2);
      }
      add_values(weights, values);
    }

    wait_for_copies<0>();
    __syncthreads();
    if constexpr (S::kDecode) {
      merge_warps_and_store();
    } else {
      store();
    }
  }

 private:
  static constexpr int kWarps = S::kWarps, kThreads = S::kThreads;
  static constexpr int kPieceKeys = S::piece_keys(kSharedLimit), kStages = S::stages(kSharedLimit);
  static constexpr int kPieceBytes = kPieceKeys * S::kKeyBytes;
  static constexpr int kWarpKeys = S::kDecode ? kPieceKeys / kWarps : kPieceKeys,
                       kKeyBlocks = kWarpKeys / kBlockColumns;
  static constexpr int kRowVectors = S::kHeadSize / kVectorValues, kPassRows = kThreads / kRowVectors;
  static constexpr int kFields = 16 / S::kBits;  // of a unit; so a key's vector holds as many blocks of 8 values
  static constexpr int kStepBytes = kStepDepth * kValueBytes;
  using Tile = Softmax<S::kHeadSize>;
  using Finding = attention::Finding<S::kHeadSize>;

  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ __forceinline__ int warp_row() { return S::kDecode ? 0 : warp() * S::kWarpTiles * kTileRows; }
  static __device__ __forceinline__ int warp_key() { return S::kDecode ? warp() * kWarpKeys : 0; }

  // A thread copies the same vector of every kPassRows-th row.
  static __device__ __forceinline__ int copy_row() { return threadIdx.x / kRowVectors; }
  static __device__ __forceinline__ int copy_value() { return threadIdx.x % kRowVectors * kVectorValues; }
  static __device__ __forceinline__ int copy_offset() {
    return copy_row() * S::kQueryBytes + copy_value() * kValueBytes;
  }

  __device__ __forceinline__ void copy_queries() const {
#pragma unroll 2
    for (int first = 0; first + copy_row() < S::kRows; first += kPassRows) {
      const bool inside = first + copy_row() < rows_ && copy_value() < problem_.head_size;
      const int64_t offset = sequence_.head_index(first_row_ + first + copy_row()) * problem_.head_size + copy_value();
      copy_async(queries_ + first * S::kQueryBytes + copy_offset(), problem_.q + (inside ? offset : 0), inside);
    }
  }

  // A key past the end is never read, and may have no page.
  __device__ __forceinline__ const uint16_t* row_of(const Cache& cache, int key) const {
    return cache.at(sequence_.slot_of(min(key, keys_.needed.end - 1)), sequence_.key_head());
  }

  // Piece 0 holds the keys from `key` on, piece 1 their values, piece 2 the next keys. Past the end come zeros,
  // since whatever the cache holds there may be a NaN.
  __device__ __forceinline__ void copy_piece(int piece, int key, SharedAddress to) const {
    const Cache& cache = piece % 2 ? problem_.values : problem_.keys;
    key += piece / 2 * kPieceKeys;
    if (key < keys_.needed.end) {
      constexpr int kKeyVectors = kRowVectors / kFields, kPassKeys = kThreads / kKeyVectors;
      const int own = threadIdx.x / kKeyVectors, unit = threadIdx.x % kKeyVectors * kVectorValues;
      const int keys_left = unit * kFields < problem_.head_size ? keys_.needed.end - key - own : 0;
      static_assert(kPageSlots % kPassKeys == 0);
      const uint16_t* from = nullptr;
#pragma unroll
      for (int row = 0; row < kPieceKeys; row += kPassKeys, from += int64_t(kPassKeys) * cache.slot_stride) {
        if (row % kPageSlots == 0) from = row_of(cache, key + row + own) + unit;
        if (kPieceKeys % kPassKeys == 0 || row + own < kPieceKeys)
          copy_async(to + (row + own) * S::kKeyBytes + unit * kValueBytes, from, row < keys_left);
      }
      if constexpr (S::kBits < 16) copy_grids(piece % 2 ? problem_.value_grids : problem_.key_grids, key, to);
    }
    commit_copies();
  }

  __device__ __forceinline__ void copy_grids(const Cache& grids, int key, SharedAddress to) const {
    static_assert(kPieceKeys <= kThreads);
    if (threadIdx.x >= kPieceKeys) return;
    key += threadIdx.x;
    copy_word_async(to + threadIdx.x * S::kKeyBytes + S::kGridOffset, row_of(grids, key), key < keys_.needed.end);
  }

  // For two of a piece's keys.
  static __device__ __forceinline__ Grids grids_of(SharedAddress piece, int low, int high) {
    if constexpr (S::kBits == 16) return {};
    const SharedAddress grids = piece + S::kGridOffset;
    const uint32_t first = load_shared_word(grids + low * S::kKeyBytes);
    return join_grids(first, high == low ? first : load_shared_word(grids + high * S::kKeyBytes));
  }

  // Waits for a piece, and starts to refill the stage of the one before it. Returns this warp's part.
  __device__ __forceinline__ SharedAddress next_piece(int piece, int key) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    const int stage = stage_;
    copy_piece(piece + kStages - 1, key, stages_ + (stage ? stage - 1 : kStages - 1) * kPieceBytes);
    stage_ = stage == kStages - 1 ? 0 : stage + 1;
    return stages_ + stage * kPieceBytes + warp_key() * S::kKeyBytes;
  }

  // For ldmatrix on a 16 x 16 square: its quarters in the order of an A fragment, or of two B fragments.
  static __device__ __forceinline__ int down_first(int row_bytes) {
    return lane() % 16 * row_bytes + lane() / 16 * kVectorBytes;
  }
  static __device__ __forceinline__ int across_first(int row_bytes) {
    return (lane() % 8 + lane() / 16 * 8) * row_bytes + lane() / 8 % 2 * kVectorBytes;
  }

  // A square of units holds kFields steps: the fields of its first vector, then those of its second.
  __device__ __forceinline__ void score(float (&scores)[S::kWarpTiles][kKeyBlocks][4], SharedAddress keys) const {
    const SharedAddress queries = queries_ + warp_row() * S::kQueryBytes + down_first(S::kQueryBytes);
    Grids grids[kKeyBlocks];
    uint32_t units[kKeyBlocks / 2][4];
#pragma unroll
    for (int block = 0; block < kKeyBlocks; ++block) {
      const int key = block * kBlockColumns + lane() / 4;
      grids[block] = grids_of(keys, key, key);
    }
#pragma unroll
    for (int step = 0; step < S::kHeadSize / kStepDepth; ++step) {
      uint32_t a[S::kWarpTiles][4];
#pragma unroll
      for (int t = 0; t < S::kWarpTiles; ++t)
        load_matrices(a[t], queries + t * kTileRows * S::kQueryBytes + step * kStepBytes);
#pragma unroll
      for (int block = 0; block < kKeyBlocks; ++block) {
        if (step % kFields == 0 && block % 2 == 0) {
          load_matrices(units[block / 2], keys + across_first(S::kKeyBytes) + block * kBlockColumns * S::kKeyBytes +
                                              step / kFields * kStepBytes);
        }
        const auto fragment = [&](int half) {
          const int field = step % kFields * 2 + half;
          return dequantize<T, S::kBits>(units[block / 2][block % 2 * 2 + field / kFields], field % kFields,
                                         grids[block]);
        };
        const uint32_t b0 = fragment(0), b1 = fragment(1);
#pragma unroll
        for (int t = 0; t < S::kWarpTiles; ++t) mma<T>(scores[t][block], a[t], b0, b1);
      }
    }
  }

  __device__ __forceinline__ void hide_unseen(float (&scores)[S::kWarpTiles][kKeyBlocks][4], int key) const {
#pragma unroll
    for (int i = 0; i < S::kWarpTiles * 2; ++i) {
      const KeyRange visible = sequence_.visible(first_row_ + warp_row() + i * 8 + lane() / 4);
      mask(scores[i / 2], i % 2, visible, key + warp_key() + lane() % 4 * 2);
    }
  }

  __device__ __forceinline__ void add_values(const uint32_t (&weights)[S::kWarpTiles][kKeyBlocks / 2][4],
                                             SharedAddress values) {
#pragma unroll
    for (int step = 0; step < kKeyBlocks / 2; ++step) {
      const SharedAddress rows = values + step * kStepDepth * S::kKeyBytes;
      const int key = lane() % 4 * 2;
      const Grids grids[2] = {grids_of(rows, key, key + 1), grids_of(rows, key + 8, key + 9)};
      uint32_t units[4];
#pragma unroll
      for (int block = 0; block < Tile::kValueBlocks; ++block) {
        const int field = block % (2 * kFields);
        if (field == 0)
          load_transposed_matrices(units, rows + down_first(S::kKeyBytes) + block / (2 * kFields) * kStepBytes);
        const auto fragment = [&](int half) {
          return dequantize<T, S::kBits>(units[field / kFields * 2 + half], field % kFields, grids[half]);
        };
        const uint32_t b0 = fragment(0), b1 = fragment(1);
#pragma unroll
        for (int t = 0; t < S::kWarpTiles; ++t) mma<T>(tiles_[t].weighted[block], weights[t][step], b0, b1);
      }
    }
  }

  // Through the queries' place in shared memory, so that whole vectors are written.
  __device__ __forceinline__ void store() const {
#pragma unroll
    for (int i = 0; i < S::kWarpTiles * 2; ++i) {
      const Tile& tile = tiles_[i / 2];
      const int row = i % 2;
      const int64_t head = sequence_.head_index(first_row_ + warp_row() + i * 8 + lane() / 4);
      const float scale = inverse_total(problem_, head, tile.maximum[row], tile.row_total(row));
      const SharedAddress to = queries_ + (warp_row() + i * 8 + lane() / 4) * S::kQueryBytes + lane() % 4 * 4;
#pragma unroll
      for (int block = 0; block < Tile::kValueBlocks; ++block) {
        const float* pair = &tile.weighted[block][2 * row];
        store_shared(to + block * kVectorBytes, round_pair<T>(pair[0] * scale, pair[1] * scale));
      }
    }
    __syncthreads();
    for (int first = 0; first + copy_row() < rows_ && copy_value() < problem_.head_size; first += kPassRows) {
      uint16_t* to = problem_.out + sequence_.head_index(first_row_ + first + copy_row()) * problem_.head_size;
      *reinterpret_cast<uint4*>(to + copy_value()) =
          load_shared_uint4(queries_ + first * S::kQueryBytes + copy_offset());
    }
  }

  __device__ __forceinline__ void merge_warps_and_store() const {
    auto findings = reinterpret_cast<Finding(*)[kWarps]>(attention_shared);
    const Tile& tile = tiles_[0];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = tile.row_total(row);
      if (row * 8 + lane() / 4 >= rows_) continue;
      Finding& own = findings[row * 8 + lane() / 4][warp()];
      if (lane() % 4 == 0) own.maximum = tile.maximum[row], own.total = total;
#pragma unroll
      for (int block = 0; block < Tile::kValueBlocks; ++block) {
        const float* pair = &tile.weighted[block][2 * row];
        *reinterpret_cast<float2*>(own.weighted + block * kBlockColumns + lane() % 4 * 2) = {pair[0], pair[1]};
      }
    }
    __syncthreads();
    for (int row = warp(); row < rows_; row += kWarps) merge_row(findings[row], sequence_.head_index(first_row_ + row));
  }

  __device__ __forceinline__ void merge_row(const Finding (&findings)[kWarps], int64_t head) const {
    float maximum = negative_infinity(), shares[kWarps], total = 0;
#pragma unroll
    for (const Finding& finding : findings) maximum = fmaxf(maximum, finding.maximum);
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      shares[w] = exp2_fast(findings[w].maximum - reference_point(maximum));
      total += shares[w] * findings[w].total;
    }
    const float scale = inverse_total(problem_, head, maximum, total);
    const RowOutput<T> output(problem_, head);
    if (lane() == 0) output.store_weight(maximum, total);

    for (int value = 2 * lane(); value < problem_.head_size; value += 2 * kWarpSize) {
      float2 sum = {};
#pragma unroll
      for (int w = 0; w < kWarps; ++w) {
        const float2 pair = *reinterpret_cast<const float2*>(findings[w].weighted + value);
        sum = {fmaf(pair.x, shares[w] * scale, sum.x), fmaf(pair.y, shares[w] * scale, sum.y)};
      }
      output.store(value, sum);
    }
  }

  const Problem& problem_;
  const Sequence& sequence_;
  const int first_row_, rows_;
  const SharedAddress queries_, stages_;
  const BlockKeys keys_;
  int stage_ = 0;
  Tile tiles_[S::kWarpTiles];
};

template <typename T, typename S>
__global__ void __launch_bounds__(S::kThreads, 2) mma_attend(const __grid_constant__ Problem problem, LaunchGrid grid) {
#ifdef __CUDA_ARCH__
  constexpr int kSharedLimit = sure_shared_bytes(__CUDA_ARCH__ / 10);
  if constexpr (kHasTensorCores<T> && S::fits(kSharedLimit)) {
    let_next_kernel_start();
    if constexpr (S::kDecode) {  // the lengths may yet change, but a wrong guess is harmless
      const Place place(grid);
      const Sequence guess(problem, place.sequence, place.key_head);
      const Block<T, S, kSharedLimit> block(problem, guess, 0);
      block.prefetch_keys();
      wait_for_previous_kernel();
      block.fetch_first_page();
    } else {
      wait_for_previous_kernel();
    }
    const Place place = Place::of<S::kDecode, S::kRows>(problem, grid);
    const Sequence sequence(problem, place.sequence, place.key_head);
    place.for_own_rows<S::kRows>(sequence.rows(), [&](int first_row) {
      Block<T, S, kSharedLimit>(problem, sequence, first_row).run();
      __syncthreads();
    });
  }
#endif
}

template <typename S>
cudaError_t launch(const Problem& problem, const LaunchGrid& grid, const Device& device, cudaStream_t stream) {
  const int shared_bytes = S::shared_bytes(sure_shared_bytes(device.code_architecture));
  const Launch launch(device, grid.blocks, S::kThreads, shared_bytes, stream);
  return with_type(problem.bfloat16,
                   [&](auto type) { return launch.run<mma_attend<decltype(type), S>>(problem, grid); });
}

template <int kHeadSize, int kBits>
Kernel kernel_for(const Problem& problem, const Device& device) {
  using Decode = Shape<kHeadSize, kBits, true>;
  using Prefill = Shape<kHeadSize, kBits, false>;
  static_assert(Prefill::fits(kTuringSharedBytes));
  const int limit = sure_shared_bytes(device.code_architecture);
  if constexpr (kBits == 4 && kHeadSize == 128) {  // dequantizing sets the time, and more warps hide its latency
    using Crowded = Shape<kHeadSize, kBits, true, 8>;
    if (has_few_rows(problem) && Crowded::fits(limit)) {
      return {Crowded::kRows, Crowded::piece_keys(limit), 2, true, false, launch<Crowded>};
    }
  }
  if (has_few_rows(problem) && Decode::fits(limit)) {
    constexpr int kBlocksPerSm = kBits < 16 ? 2 : 1;  // dequantizing needs the warps
    return {Decode::kRows, Decode::piece_keys(limit), kBlocksPerSm, true, false, launch<Decode>};
  }
  return {Prefill::kRows, Prefill::piece_keys(limit), 2, false, false, launch<Prefill>};
}

template <int kHeadSize>
Kernel kernel_for(const Problem& problem, const Device& device) {
  if (problem.bits == 4) return kernel_for<kHeadSize, 4>(problem, device);
  if (problem.bits == 8) return kernel_for<kHeadSize, 8>(problem, device);
  return kernel_for<kHeadSize, 16>(problem, device);
}

}  // namespace

Kernel mma_kernel(const Problem& problem, const Device& device) {
  if (problem.head_size <= 64) return kernel_for<64>(problem, device);
  if (problem.head_size <= 128) return kernel_for<128>(problem, device);
  return kernel_for<kMaxHeadSize>(problem, device);
}

}  // namespace awq::attention
