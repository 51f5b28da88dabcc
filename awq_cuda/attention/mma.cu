// Fused attention on mma.sync, for every card from Turing on.
//
// A block has some rows of one key head of one sequence. Keys and values come by turns, as pieces, through a ring in
// shared memory. For prefill the warps divide the rows. For decode there are few rows, so the warps divide each
// piece's keys.
#include "attention/kernel.cuh"

namespace awq::attention {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kMinSlots = 2;

// `kHeadSize` is the next size up from the problem's; the difference is filled with zeros.
template <int kHeadSize_, bool kDecode_>
struct Shape {
  static constexpr int kHeadSize = kHeadSize_;
  static constexpr bool kDecode = kDecode_;
  static constexpr int kWarpTiles = kDecode || kHeadSize > 128 ? 1 : 2;
  static constexpr int kRows = (kDecode ? 1 : kWarps) * kWarpTiles * kTileRows;
  static constexpr int kRowBytes = kHeadSize * kValueBytes + kVectorBytes;  // padded against bank conflicts

  // These depend on how much shared memory the code may count on.
  static constexpr AWQ_HOST_DEVICE int piece_keys(int limit) {
    if (kDecode) return kWarps * (kHeadSize > 64 ? 1 : 2) * kStepDepth;
    return (kRows + 2 * 64) * kRowBytes <= limit ? 64 : (kRows + 2 * 32) * kRowBytes <= limit ? 32 : 16;
  }
  static constexpr AWQ_HOST_DEVICE int slots(int limit) {
    const int fitting = (limit / kRowBytes - kRows) / piece_keys(limit), most = kDecode ? 6 : 4;
    return fitting < most ? fitting : most;
  }
  static constexpr int shared_bytes(int limit) { return (kRows + slots(limit) * piece_keys(limit)) * kRowBytes; }
};

// Turing's limit, or else the least that later cards have.
constexpr AWQ_HOST_DEVICE int shared_limit(int architecture) { return (architecture < 80 ? 64 : 99) * 1024; }

extern __shared__ __align__(128) char attention_shared[];

template <typename T, typename S, int kSharedLimit>
class Block {
 public:
  __device__ __forceinline__ Block(const Problem& problem, const Sequence& sequence, int first_row)
      : problem_(problem), sequence_(sequence), first_row_(first_row),
        rows_(min(S::kRows, sequence.rows() - first_row)), queries_(shared_address(attention_shared)),
        ring_(queries_ + S::kRows * S::kRowBytes), keys_(sequence.keys_of(first_row, S::kRows, kPieceKeys)) {}

  __device__ __forceinline__ void run() {
    copy_queries();
#pragma unroll
    for (int piece = 0; piece < kSlots - 1; ++piece) copy_piece(piece, keys_.needed.first, ring_ + piece * kPieceBytes);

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
      uint32_t weights[S::kWarpTiles][kKeyBlocks / 2][4];
#pragma unroll
      for (int t = 0; t < S::kWarpTiles; ++t)
        tiles_[t].template weigh<T>(weights[t], scores[t], score_to_log2(problem_));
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
  static constexpr int kPieceKeys = S::piece_keys(kSharedLimit), kSlots = S::slots(kSharedLimit);
  static constexpr int kPieceBytes = kPieceKeys * S::kRowBytes;
  static constexpr int kWarpKeys = S::kDecode ? kPieceKeys / kWarps : kPieceKeys,
                       kKeyBlocks = kWarpKeys / kBlockColumns;
  static constexpr int kRowVectors = S::kHeadSize / kVectorValues, kPassRows = kThreads / kRowVectors;
  static constexpr int kStepBytes = kStepDepth * kValueBytes, kTileBytes = kTileRows * S::kRowBytes;
  using Tile = Softmax<S::kHeadSize>;

  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ __forceinline__ int warp_row() { return S::kDecode ? 0 : warp() * S::kWarpTiles * kTileRows; }
  static __device__ __forceinline__ int warp_key() { return S::kDecode ? warp() * kWarpKeys : 0; }

  // A thread copies the same vector of every kPassRows-th row.
  static __device__ __forceinline__ int copy_row() { return threadIdx.x / kRowVectors; }
  static __device__ __forceinline__ int copy_value() { return threadIdx.x % kRowVectors * kVectorValues; }
  static __device__ __forceinline__ int copy_offset() { return copy_row() * S::kRowBytes + copy_value() * kValueBytes; }

  __device__ __forceinline__ void copy_queries() const {
#pragma unroll 2
    for (int first = 0; first < S::kRows; first += kPassRows) {
      const bool inside = first + copy_row() < rows_ && copy_value() < problem_.head_size;
      const int64_t offset = sequence_.head_index(first_row_ + first + copy_row()) * problem_.head_size + copy_value();
      copy_async(queries_ + first * S::kRowBytes + copy_offset(), problem_.q + (inside ? offset : 0), inside);
    }
  }

  // Piece 0 holds the keys from `key` on, piece 1 their values, piece 2 the next keys. Past the end come zeros,
  // since whatever the cache holds there may be a NaN.
  __device__ __forceinline__ void copy_piece(int piece, int key, SharedAddress to) const {
    const Cache& cache = piece % 2 ? problem_.values : problem_.keys;
    key += piece / 2 * kPieceKeys;
    if (key < keys_.needed.end) {
      const int rows_left = copy_value() < problem_.head_size ? keys_.needed.end - key - copy_row() : 0;
      const uint16_t* from = sequence_.first_of(cache) + (key + copy_row()) * cache.slot_stride + copy_value();
#pragma unroll
      for (int row = 0; row < kPieceKeys; row += kPassRows, from += kPassRows * cache.slot_stride) {
        copy_async(to + row * S::kRowBytes + copy_offset(), from, row < rows_left);
      }
    }
    commit_copies();
  }

  // Waits for a piece, and starts to refill the slot of the one before it. Returns this warp's part.
  __device__ __forceinline__ SharedAddress next_piece(int piece, int key) {
    wait_for_copies<kSlots - 2>();
    __syncthreads();
    const int slot = slot_;
    copy_piece(piece + kSlots - 1, key, ring_ + (slot ? slot - 1 : kSlots - 1) * kPieceBytes);
    slot_ = slot == kSlots - 1 ? 0 : slot + 1;
    return ring_ + slot * kPieceBytes + warp_key() * S::kRowBytes;
  }

  // For ldmatrix on a 16 x 16 square: its quarters in the order of an A fragment, or of two B fragments.
  static __device__ __forceinline__ int down_first() { return lane() % 16 * S::kRowBytes + lane() / 16 * kVectorBytes; }
  static __device__ __forceinline__ int across_first() {
    return (lane() % 8 + lane() / 16 * 8) * S::kRowBytes + lane() / 8 % 2 * kVectorBytes;
  }

  __device__ __forceinline__ void score(float (&scores)[S::kWarpTiles][kKeyBlocks][4], SharedAddress keys) const {
    const SharedAddress queries = queries_ + warp_row() * S::kRowBytes + down_first();
#pragma unroll
    for (int step = 0; step < S::kHeadSize / kStepDepth; ++step) {
      uint32_t a[S::kWarpTiles][4], b[4];
#pragma unroll
      for (int t = 0; t < S::kWarpTiles; ++t) load_matrices(a[t], queries + t * kTileBytes + step * kStepBytes);
#pragma unroll
      for (int block = 0; block < kKeyBlocks; block += 2) {
        load_matrices(b, keys + across_first() + block / 2 * kTileBytes + step * kStepBytes);
#pragma unroll
        for (int t = 0; t < S::kWarpTiles; ++t) {
          mma<T>(scores[t][block], a[t], b[0], b[1]);
          mma<T>(scores[t][block + 1], a[t], b[2], b[3]);
        }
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
#pragma unroll
      for (int block = 0; block < Tile::kValueBlocks; block += 2) {
        uint32_t b[4];
        load_transposed_matrices(b, values + down_first() + step * kTileBytes + block / 2 * kStepBytes);
#pragma unroll
        for (int t = 0; t < S::kWarpTiles; ++t) {
          mma<T>(tiles_[t].weighted[block], weights[t][step], b[0], b[1]);
          mma<T>(tiles_[t].weighted[block + 1], weights[t][step], b[2], b[3]);
        }
      }
    }
  }

  // Through the queries' place in shared memory, so that whole vectors are written.
  __device__ __forceinline__ void store() const {
#pragma unroll
    for (int i = 0; i < S::kWarpTiles * 2; ++i) {
      const Tile& tile = tiles_[i / 2];
      const int row = i % 2;
      const float scale = inverse_or_zero(tile.row_total(row));
      const SharedAddress to = queries_ + (warp_row() + i * 8 + lane() / 4) * S::kRowBytes + lane() % 4 * 4;
#pragma unroll
      for (int block = 0; block < Tile::kValueBlocks; ++block) {
        const float* pair = &tile.weighted[block][2 * row];
        store_shared(to + block * kVectorBytes, round_pair<T>(pair[0] * scale, pair[1] * scale));
      }
    }
    __syncthreads();
    for (int first = 0; first + copy_row() < rows_ && copy_value() < problem_.head_size; first += kPassRows) {
      uint16_t* to = problem_.out + sequence_.head_index(first_row_ + first + copy_row()) * problem_.head_size;
      *reinterpret_cast<uint4*>(to + copy_value()) = load_shared_uint4(queries_ + first * S::kRowBytes + copy_offset());
    }
  }

  // What one warp has found for one row.
  struct alignas(kVectorBytes) Finding {
    float weighted[S::kHeadSize], maximum, total;
  };

  __device__ __forceinline__ void merge_warps_and_store() const {
    static_assert(sizeof(Finding) * kWarps * kTileRows <= (S::kRows + kSlots * kPieceKeys) * S::kRowBytes);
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
    const float scale = inverse_or_zero(total);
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
  const SharedAddress queries_, ring_;
  const BlockKeys keys_;
  int slot_ = 0;
  Tile tiles_[S::kWarpTiles];
};

template <typename T, typename S>
__global__ void __launch_bounds__(kThreads, 2) mma_attend(const __grid_constant__ Problem problem, int row_blocks) {
#ifdef __CUDA_ARCH__
  constexpr int kSharedLimit = shared_limit(__CUDA_ARCH__ / 10);
  if constexpr (kHasTensorCores<T> && S::slots(kSharedLimit) >= kMinSlots) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const Place place = Place::of<S::kDecode, S::kRows>(problem, row_blocks);
    const Sequence sequence(problem, place.sequence, place.key_head);
    place.for_own_rows<S::kRows>(sequence.rows(), [&](int first_row) {
      Block<T, S, kSharedLimit>(problem, sequence, first_row).run();
      __syncthreads();
    });
  }
#endif
}

template <typename S>
cudaError_t launch(const Problem& problem, dim3 grid, int row_blocks, const Device& device, cudaStream_t stream) {
  const Launch launch(device, grid, kThreads, S::shared_bytes(shared_limit(device.code_architecture)), stream);
  return with_type(problem.bfloat16,
                   [&](auto type) { return launch.run<mma_attend<decltype(type), S>>(problem, row_blocks); });
}

template <int kHeadSize>
Kernel kernel_for(const Problem& problem, const Device& device) {
  using Decode = Shape<kHeadSize, true>;
  using Prefill = Shape<kHeadSize, false>;
  const int limit = shared_limit(device.code_architecture);
  if (has_few_rows(problem) && Decode::slots(limit) >= kMinSlots) {
    return {Decode::kRows, Decode::piece_keys(limit), 1, launch<Decode>};
  }
  return {Prefill::kRows, Prefill::piece_keys(limit), 0, launch<Prefill>};
}

}  // namespace

Kernel mma_kernel(const Problem& problem, const Device& device) {
  if (problem.head_size <= 64) return kernel_for<64>(problem, device);
  if (problem.head_size <= 128) return kernel_for<128>(problem, device);
  return kernel_for<kMaxHeadSize>(problem, device);
}

}  // namespace awq::attention
