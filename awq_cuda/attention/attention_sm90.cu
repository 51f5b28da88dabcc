// Fused attention on Hopper.
//
// A block is one warpgroup, with 64 rows of one key head of one sequence and their queries in registers. Tiles of keys
// and of values, the pieces, take turns in the stages of a pipeline, which one thread refills by TMA while the tensor
// cores are busy. For decode most rows are padding, which costs nothing beside the wait for memory. In a large prefill,
// a block goes on to the same rows of a second key head, whose first pieces follow the first head's last.
#include "attention/kernel.cuh"
#include "common/sm90.cuh"
#include "common/wgmma.cuh"

namespace awq::attention {
namespace {

constexpr int kPieceKeys = kPageSlots;
constexpr int kTmaBoxValues = 64, kTmaBoxRowBytes = kTmaBoxValues * kValueBytes,
              kTmaBoxBytes = kPieceKeys * kTmaBoxRowBytes;
constexpr int kBarrierBytes = 1024;

constexpr int kThreads = kWarpgroupWarps * kWarpSize, kRows = kWarpgroupWarps * kTileRows;

// An SM has several blocks, so that one's softmax runs beside another's wgmma. Decode's take half of its shared memory.
template <int kHeadSize_, bool kDecode_>
struct Shape {
  static constexpr int kHeadSize = kHeadSize_;
  static constexpr bool kDecode = kDecode_;
  static constexpr int kBlocksPerSm = kDecode ? 2 : 3, kPipelineBytes = (kDecode ? 48 : 64) * 1024;
  static constexpr int kTmaBoxes = kHeadSize / kTmaBoxValues, kPieceBytes = kTmaBoxes * kTmaBoxBytes;
  static constexpr int kStages = kPipelineBytes / kPieceBytes;
  static constexpr int kSharedBytes = kBarrierBytes + kStages * kPieceBytes;
};

struct Maps {
  TensorMap keys, values;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Pieces are numbered from the start of the kernel, across all of the block's rows.
template <typename S>
class Pipeline {
 public:
  __device__ __forceinline__ explicit Pipeline(SharedAddress shared) : shared_(shared) {
    if (threadIdx.x < S::kStages) {
      full_barrier(threadIdx.x).init(1);
      drained(threadIdx.x).init(kThreads);
      fence_barrier_init();
    }
    __syncthreads();
  }

  __device__ __forceinline__ void fill(uint32_t piece, const TensorMap& map, int head, int first_slot) const {
    drained(piece).wait(lap(piece) ^ 1);
    full_barrier(piece).arrive_expecting(S::kPieceBytes);
#pragma unroll
    for (int box = 0; box < S::kTmaBoxes; ++box) {
      tma_load(address(piece) + box * kTmaBoxBytes, map, head, first_slot, box * kTmaBoxValues, full_barrier(piece),
               cache_policy(S::kDecode));
    }
  }

  __device__ __forceinline__ SharedAddress acquire(uint32_t piece) const {
    full_barrier(piece).wait(lap(piece));
    return address(piece);
  }

  __device__ __forceinline__ void release(uint32_t piece) const { drained(piece).arrive(); }

 private:
  static __device__ __forceinline__ uint32_t lap(uint32_t piece) { return piece / S::kStages % 2; }
  __device__ __forceinline__ Barrier full_barrier(uint32_t piece) const {
    return {shared_ + piece % S::kStages * 2 * Barrier::kBytes};
  }
  __device__ __forceinline__ Barrier drained(uint32_t piece) const {
    return {full_barrier(piece).address + Barrier::kBytes};
  }
  __device__ __forceinline__ SharedAddress address(uint32_t piece) const {
    return shared_ + kBarrierBytes + piece % S::kStages * S::kPieceBytes;
  }

  const SharedAddress shared_;
};

template <typename T, typename S>
class Block {
 public:
  __device__ __forceinline__ Block(const Problem& problem, const Maps& maps, const Sequence& sequence, int first_row,
                                   const Pipeline<S>& pipeline, uint32_t first_piece)
      : problem_(problem), maps_(maps), sequence_(sequence), pipeline_(pipeline), first_piece_(first_piece),
        warp_(uniform_warp_index()), own_row_(first_row + warp_ * kTileRows + lane() / 4),
        has_rows_(!S::kDecode || first_row + warp_ * kTileRows < sequence.rows()),
        keys_(sequence.keys_of(first_row, kRows, kPieceKeys)),
        pieces_(2 * ceil_div(max(keys_.needed.end - keys_.needed.first, 0), kPieceKeys)) {}

  __device__ __forceinline__ void fetch_first_page() const { sequence_.fetch_page_of(keys_.needed.first); }

  // Brings the pipeline's first pieces as far as L2.
  __device__ __forceinline__ void prefetch_keys() const {
    if (warp_ > 0 || !elect_one()) return;
    for (int piece = 0; piece < min(pieces_, S::kStages); ++piece) {
      const int slot = sequence_.template slot_of<true>(first_key(piece));
#pragma unroll
      for (int box = 0; box < S::kTmaBoxes; ++box)
        tma_prefetch(map(piece), sequence_.key_head(), slot, box * kTmaBoxValues);
    }
  }

  // The flags tell whether the block has a key head before and after this one. Returns the number of pieces it took.
  __device__ __forceinline__ int run(bool follows, bool is_followed) {
    const bool can_lead_in = pieces_ >= kLead;
    leads_in_ = is_followed && can_lead_in;
    for (int piece = follows && can_lead_in ? kLead : 0; piece < kLead; ++piece) fill(piece);
    load_queries();
#pragma unroll 1
    for (int piece = 0; piece < pieces_; piece += 2) {
      float scores[kKeyBlocks][4];
      uint32_t weights[kKeyBlocks / 2][4] = {};
      start_scores(scores, pipeline_.acquire(first_piece_ + piece));
      finish(piece, scores);
      if (has_rows_) weigh(weights, scores, first_key(piece));
      const SharedAddress values = pipeline_.acquire(first_piece_ + piece + 1);
      clear_past_the_end(values, sequence_.keys() - first_key(piece));
      start_values(weights, values);
      finish(piece + 1, tile_.weighted);
    }
    if (has_rows_) store();
    return pieces_;
  }

 private:
  static constexpr int kKeyBlocks = kPieceKeys / kBlockColumns, kHeadSteps = S::kHeadSize / kStepDepth;
  static constexpr int kLead = S::kStages - 1;

  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  __device__ __forceinline__ int first_key(int piece) const { return keys_.needed.first + piece / 2 * kPieceKeys; }
  __device__ __forceinline__ const TensorMap& map(int piece) const { return piece % 2 ? maps_.values : maps_.keys; }

  // By the last warp, which in decode has no rows. A prefill lets the next kernel in as its own reads end, so that its
  // first reads fill the gap between them.
  __device__ __forceinline__ void fill(int piece) const {
    if (warp_ == kWarpgroupWarps - 1 && (piece < pieces_ || leads_in_) && elect_one()) {
      const bool is_next = piece >= pieces_;
      pipeline_.fill(first_piece_ + piece, map(piece), sequence_.key_head() + is_next,
                     sequence_.slot_of(first_key(is_next ? piece - pieces_ : piece)));
      if (!S::kDecode && !leads_in_ && piece == pieces_ - 1) let_next_kernel_start();
    }
  }

  __device__ __forceinline__ void load_queries() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int values = own_row_ + 8 * row < sequence_.rows() ? problem_.head_size : 0;
      const uint16_t* from =
          problem_.q + sequence_.head_index(own_row_ + 8 * row) * problem_.head_size + lane() % 4 * 2;
      // A row's four lanes each take a quarter of the next key head's query.
      if (leads_in_ && values) prefetch(from + problem_.group() * values + lane() % 4 * (values / 4 - 2));
#pragma unroll
      for (int block = 0; block < 2 * kHeadSteps; ++block) {
        const int value = block * kBlockColumns;
        queries_[block / 2][block % 2 * 2 + row] =
            value < values ? *reinterpret_cast<const uint32_t*>(from + value) : 0;
      }
    }
  }

  __device__ __forceinline__ void start_scores(float (&scores)[kKeyBlocks][4], SharedAddress keys) {
    constexpr int kTmaBoxSteps = kTmaBoxValues / kStepDepth;
    pin(queries_);
    wgmma_fence();
    wgmma<T, kOverwrite>(scores, queries_[0], swizzled_operand(keys));
#pragma unroll
    for (int step = 1; step < kHeadSteps; ++step) {
      const int offset = step / kTmaBoxSteps * kTmaBoxBytes + step % kTmaBoxSteps * kStepDepth * kValueBytes;
      wgmma<T>(scores, queries_[step], advance_operand(swizzled_operand(keys), offset));
    }
    wgmma_commit();
  }

  __device__ __forceinline__ void start_values(uint32_t (&weights)[kKeyBlocks / 2][4], SharedAddress values) {
    const uint64_t operand = swizzled_operand(values, kTmaBoxBytes);
    pin(tile_.weighted), pin(weights);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeyBlocks / 2; ++step) {
      wgmma<T, kTransposedB>(tile_.weighted, weights[step],
                             advance_operand(operand, step * kStepDepth * kTmaBoxRowBytes));
    }
    wgmma_commit();
  }

  template <typename Sums>
  __device__ __forceinline__ void finish(int piece, Sums& sums) const {
    fill(piece + kLead);
    wgmma_wait<0>();
    pin(sums);
    pipeline_.release(first_piece_ + piece);
  }

  __device__ __forceinline__ void weigh(uint32_t (&weights)[kKeyBlocks / 2][4], float (&scores)[kKeyBlocks][4],
                                        int key) {
    if (problem_.softcap > 0) cap(scores, problem_.scale / problem_.softcap);
    if (keys_.partly_hidden(key, kPieceKeys)) {
#pragma unroll
      for (int row = 0; row < 2; ++row) mask(scores, row, sequence_.visible(own_row_ + 8 * row), key + lane() % 4 * 2);
    }
    tile_.template weigh<T>(weights, scores, score_to_log2(problem_));
  }

  // Whatever the cache holds past the sequence's end may be a NaN, which a weight of zero wouldn't remove.
  __device__ __forceinline__ void clear_past_the_end(SharedAddress values, int keys_left) const {
    if (keys_left >= kPieceKeys) return;
    for (int offset = keys_left * kTmaBoxRowBytes + threadIdx.x * kVectorBytes; offset < kTmaBoxBytes;
         offset += kThreads * kVectorBytes) {
#pragma unroll
      for (int box = 0; box < S::kTmaBoxes; ++box) store_shared(values + box * kTmaBoxBytes + offset, uint4{});
    }
    fence_proxy_async();
    __syncthreads();
  }

  __device__ __forceinline__ void store() const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = tile_.row_total(row);
      if (own_row_ + 8 * row >= sequence_.rows()) continue;
      const int64_t head = sequence_.head_index(own_row_ + 8 * row);
      const float scale = inverse_total(problem_, head, tile_.maximum[row], total);
      const RowOutput<T> output(problem_, head);
      if (lane() % 4 == 0) output.store_weight(tile_.maximum[row], total);
#pragma unroll
      for (int block = 0; block < tile_.kValueBlocks; ++block) {
        const float2 pair = {tile_.weighted[block][2 * row] * scale, tile_.weighted[block][2 * row + 1] * scale};
        if (block * kBlockColumns < problem_.head_size) output.store(block * kBlockColumns + lane() % 4 * 2, pair);
      }
    }
  }

  const Problem& problem_;
  const Maps& maps_;
  const Sequence& sequence_;
  const Pipeline<S>& pipeline_;
  const uint32_t first_piece_;
  const int warp_, own_row_;
  const bool has_rows_;
  const BlockKeys keys_;
  const int pieces_;
  bool leads_in_ = false;  // whether it starts the reads of the next key head
  uint32_t queries_[kHeadSteps][4];
  Softmax<S::kHeadSize> tile_;
};

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <typename T, typename S>
__global__ void __launch_bounds__(kThreads, S::kBlocksPerSm)
    wgmma_attend(const __grid_constant__ Problem problem, const __grid_constant__ Maps maps, LaunchGrid grid) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char wgmma_attention_shared[];
  const Pipeline<S> pipeline(shared_address(wgmma_attention_shared));
  if (threadIdx.x == 0) prefetch_tensor_map(maps.keys), prefetch_tensor_map(maps.values);
  if constexpr (S::kDecode) {
    // The lengths may yet change, but a wrong guess is harmless.
    const Place place(grid);
    const Sequence guess(problem, place.sequence, place.key_head);
    const Block<T, S> block(problem, maps, guess, 0, pipeline, 0);
    block.prefetch_keys();
    wait_for_previous_kernel();
    let_next_kernel_start();  // the next matmul reads its weights meanwhile
    block.fetch_first_page();
  } else {
    wait_for_previous_kernel();
  }

  const Place place = Place::of<S::kDecode, kRows>(problem, grid);
  Sequence sequence(problem, place.sequence, place.key_head);
  const int heads = S::kDecode ? 1 : grid.block_heads;
  uint32_t pieces = 0;
  place.for_own_rows<kRows>(sequence.rows(), [&](int first_row) {
#pragma unroll 1
    for (int head = 0; head < heads; ++head) {
      sequence.set_key_head(place.key_head + head);
      pieces += Block<T, S>(problem, maps, sequence, first_row, pipeline, pieces).run(head > 0, head + 1 < heads);
    }
  });
#endif
}

template <typename S>
cudaError_t launch(const Problem& problem, const LaunchGrid& grid, const Device& device, cudaStream_t stream) {
  Maps maps;
  AWQ_TRY(make_cache_tensor_map(&maps.keys, problem.keys, problem.cache_slots, problem.key_heads, problem.head_size,
                                kPieceKeys));
  AWQ_TRY(make_cache_tensor_map(&maps.values, problem.values, problem.cache_slots, problem.key_heads, problem.head_size,
                                kPieceKeys));
  const Launch launch(device, grid.blocks, kThreads, S::kSharedBytes, stream);
  return with_type(problem.bfloat16,
                   [&](auto type) { return launch.run<wgmma_attend<decltype(type), S>>(problem, maps, grid); });
}

template <typename S>
Kernel kernel() {
  return {kRows, kPieceKeys, S::kBlocksPerSm, S::kDecode, !S::kDecode, launch<S>};
}

template <int kHeadSize>
Kernel kernel_for(const Problem& problem) {
  return has_few_rows(problem) ? kernel<Shape<kHeadSize, true>>() : kernel<Shape<kHeadSize, false>>();
}

}  // namespace

Kernel wgmma_kernel(const Problem& problem) {
  return problem.head_size <= 64 ? kernel_for<64>(problem) : kernel_for<kMaxWgmmaHeadSize>(problem);
}

}  // namespace awq::attention
