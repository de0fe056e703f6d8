// The gradients of the residual and of fn on the tensor cores, in one read of the residual. A block keeps 128
// columns of fn and of its gradient in registers, for all four streams, while it walks a chunk of tokens.
//
// Tiles of 16 tokens pass through a ring in shared memory. A warp fetches and prepares one token, in whole
// cache lines, then multiplies 32 columns of one stream for all tokens, and then finishes its token.
//
// With kMixes this is the backward pass of mhc_post too. The mixed streams are made again from their sources,
// and their gradient never leaves shared memory.
#include "mhc/cuda/streams.cuh"

namespace moesaic::cuda {
namespace {

constexpr int kSpan = MhcPreBackwardTask::kTunedSpan;
constexpr int kTile = MhcPreBackwardTask::kTile;
constexpr int kThreads = kTile * kWarp;
constexpr int kRing = 3;
constexpr int kPieces = kSpan / 8;
constexpr int kRows = 24;
using Piece = Vector<BFloat16>;
using Row = Piece[kPieces];

// Each token's record is 64 bytes off a multiple of 128, so that two tokens' fragments fall in different
// banks.
struct BackwardSlot {
  Row sources[5];  // the streams, then x
  Row collapsed;
  Row through[4];  // becomes the gradient of the streams that were projected
  float terms[32];
  Coefficients coefficients;
  float padding[28];
};

// One copy fills both of each pair.
static_assert(offsetof(BackwardSlot, collapsed) == sizeof(BackwardSlot::sources));
static_assert(offsetof(BackwardSlot, coefficients) ==
              offsetof(BackwardSlot, terms) + sizeof(BackwardSlot::terms));

struct MixedStreams {
  Row rows[4];
  float padding[16];
};

struct SplitTerms {
  uint32_t high[kRows / 2];
  uint32_t low[kRows / 2];
  uint32_t padding[4];  // for `load_matrices`, whose 8 tokens then cover all banks
};

struct Memory {
  BackwardSlot ring[kRing][kTile];
  MixedStreams mixed[kTile];
  SplitTerms split[kTile];
};
static_assert(sizeof(Memory) <= MhcPreBackwardTask::kTunedSharedBytes);

struct Chunk {
  int span;
  int64_t index;
  int64_t begin;
  int64_t end;

  __device__ __forceinline__ explicit Chunk(const MhcPreBackwardTask& task) {
    const int spans = (task.shape.hidden + kSpan - 1) / kSpan;
    span = blockIdx.x % spans;
    index = blockIdx.x / spans;
    begin = index * task.chunk_tokens;
    end = min(begin + task.chunk_tokens, task.shape.tokens);
  }
};

// A warp's copies of its token of each tile. Each half of it takes a whole row, a piece to a lane.
template <bool kMixes, bool kFlat>
class Fetcher {
 public:
  __device__ __forceinline__ Fetcher(const MhcPreBackwardTask& task, const Chunk& chunk, int64_t token)
      : task_(task), half_(lane_id() / kPieces), column_(chunk.span * kSpan + lane_id() % kPieces * 8) {
    point_at(token);
  }

  // Takes tokens kTile apart. One that is not `live` comes as zeros.
  __device__ __forceinline__ void fetch(BackwardSlot& slot, int64_t token, bool live) {
    const bool present = live && column_ < task_.shape.hidden;
    // A lane's piece of two rows is the same piece of one row twice as long.
    const auto own = [](Row* rows) { return *rows + lane_id(); };
    constexpr int kPairBytes = 2 * sizeof(BFloat16);  // of a stride, to go two streams on
    copy_async(own(slot.sources), streams_, present);
    copy_async(own(slot.sources + 2), streams_ + kPairBytes * source().stride, present);
    if (task_.grad_through.rows) {
      copy_async(own(slot.through), through_, present);
      copy_async(own(slot.through + 2), through_ + kPairBytes * task_.grad_through.stride, present);
    }
    if (kMixes || half_ == 1) copy_async(own(slot.sources + 4), single_, present);
    if (is_coefficient() || lane_id() * 4 < task_.terms_width())
      copy_async<Reuse::Soon>(slot.terms + lane_id() * 4, numbers_, live);
    kFlat ? advance() : point_at(token + kTile);
  }

 private:
  static constexpr int kTermPieces = 8;

  __device__ __forceinline__ const Streams& source() const {
    return kMixes ? task_.update.forward.residual : task_.residual;
  }
  __device__ __forceinline__ bool takes_x() const { return kMixes && half_ == 0; }
  __device__ __forceinline__ bool is_coefficient() const {
    return kMixes && lane_id() >= kTermPieces && lane_id() < kTermPieces + Coefficients::kPieces;
  }

  __device__ __forceinline__ void point_at(int64_t token) {
    const auto piece_of = [&](const BFloat16* row) { return reinterpret_cast<const char*>(row + column_); };
    streams_ = piece_of(source().template at<BFloat16>(token, half_));
    through_ = piece_of(task_.grad_through.at<BFloat16>(token, half_));
    single_ = piece_of(
        (takes_x() ? task_.update.forward.x : task_.grad_collapsed_rows).template at<BFloat16>(token));
    numbers_ = is_coefficient() ? Coefficients::piece(task_.update.forward, token, lane_id() - kTermPieces)
                                : task_.terms + token * task_.terms_width() + lane_id() * 4;
  }

  __device__ __forceinline__ void advance() {
    streams_ += kTile * source().rows.stride;
    through_ += kTile * task_.grad_through.rows.stride;
    single_ += kTile * (takes_x() ? task_.update.forward.x.stride : task_.grad_collapsed_rows.stride);
    numbers_ += kTile * (lane_id() < kTermPieces       ? task_.terms_width()
                         : lane_id() < kTermPieces + 4 ? 16
                                                       : 4);
  }

  const MhcPreBackwardTask& task_;
  const int half_;
  const int column_;
  const char* streams_;
  const char* through_;
  const char* single_;  // x, or the collapse's gradient
  const float* numbers_;
};

// A warp's work on one token, four columns to a lane.
template <bool kMixes>
class TokenSteps {
 public:
  __device__ __forceinline__ TokenSteps(const MhcPreBackwardTask& task, const Chunk& chunk)
      : task_(task), chunk_(chunk), column_(chunk.span * kSpan + lane_id() * 4) {}

  __device__ __forceinline__ void prepare(const BackwardSlot& slot, SplitTerms& split,
                                          MixedStreams& mixed) const {
    const int pair = min(lane_id(), kRows / 2 - 1);
    const float2 terms = reinterpret_cast<const float2*>(slot.terms)[pair];
    const bool present = 2 * pair < task_.gates.rows;  // the head has only 4
    const SplitPair parts(present ? terms.x : 0, present ? terms.y : 0);
    if constexpr (kMixes) {
      const Coefficients weights = slot.coefficients;
      Four sources[5];
      load(slot.sources, sources);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        reinterpret_cast<Four*>(mixed.rows[j])[lane_id()] =
            TunedBuild::mix(task_.shape, sources[4], sources, weights.post, weights.comb, j);
    }
    if (lane_id() != pair) return;
    split.high[pair] = parts.high;
    split.low[pair] = parts.low;
  }

  __device__ __forceinline__ void finish(const BackwardSlot& slot, int64_t token) const {
    const int hidden = task_.shape.hidden;
    Four grads[4];
    Four results[5];
    load(slot.through, grads);
    if constexpr (kMixes) {
      const Coefficients weights = slot.coefficients;
      write_dots(slot, token);
#pragma unroll
      for (int i = 0; i < 5; ++i)
        results[i] = TunedBuild::collapse(task_.shape, grads, i < 4 ? weights.comb + 4 * i : weights.post);
    }
    if (column_ >= hidden) return;
    BFloat16* output = static_cast<BFloat16*>(task_.grad_residual) + token * (4 * hidden) + column_;
#pragma unroll
    for (int i = 0; i < 4; ++i) (kMixes ? results : grads)[i].store(output + i * hidden);
    if (kMixes) results[4].store(static_cast<BFloat16*>(task_.update.grad_x) + token * hidden + column_);
  }

 private:
  using Four = Vector<BFloat16, 4>;

  template <int kCount>
  static __device__ __forceinline__ void load(const Row* rows, Four (&values)[kCount]) {
#pragma unroll
    for (int j = 0; j < kCount; ++j) values[j] = reinterpret_cast<const Four*>(rows[j])[lane_id()];
  }

  // Every source times every gradient: this span's share of the gradients of comb and post. Rows 0 to 4 and
  // columns 0 to 3 of the product take the first half of the span, rows 8 to 12 and columns 4 to 7 the
  // second.
  __device__ __forceinline__ void write_dots(const BackwardSlot& slot, int64_t token) const {
    const int g = lane_id() / 4;
    const int q = lane_id() % 4;
    float dots[4] = {};
#pragma unroll
    for (int piece = 0; piece < kPieces / 2; piece += 4) {
      const Piece early = slot.sources[min(g, 4)][piece + q];
      const Piece late = slot.sources[min(g, 4)][kPieces / 2 + piece + q];
      const Piece grads = slot.through[g % 4][g / 4 * kPieces / 2 + piece + q];
#pragma unroll
      for (int w = 0; w < 4; w += 2)
        mma_bfloat16(dots, {early.words[w], late.words[w], early.words[w + 1], late.words[w + 1]},
                     grads.words[w], grads.words[w + 1]);
    }
    const float2 sums{dots[0] + __shfl_down_sync(kAllLanes, dots[2], 2),
                      dots[1] + __shfl_down_sync(kAllLanes, dots[3], 2)};
    const int64_t at = chunk_.span * task_.shape.tokens + token;
    float* to = g < 4 ? task_.update.grad_comb + at * 16 + g * 4 : task_.update.grad_post + at * 4;
    if (g < 5 && q < 2) reinterpret_cast<float2*>(to)[q] = sums;
  }

  const MhcPreBackwardTask& task_;
  const Chunk& chunk_;
  const int column_;
};

// A warp's two products, for 32 columns of one stream. Lane 4g + q holds 8 of them, for tokens g and g + 8,
// and word e of those 8 belongs to the e-th 8-column matrix.
template <bool kMixes>
class Products {
 public:
  __device__ __forceinline__ Products(const MhcPreBackwardTask& task, const Chunk& chunk, int warp)
      : task_(task),
        chunk_(chunk),
        g_(lane_id() / 4),
        q_(lane_id() % 4),
        stream_(warp / 4),
        first_piece_(warp % 4 * 4) {}

  __device__ __forceinline__ void load_weights() {
    const float* first = task_.gates.fn + task_.shape.offset(2 * q_, stream_) + first_column();
#pragma unroll
    for (int i = 0; i < 4 * 3; ++i) {
      const int e = i / 3, k = i % 3;
      const auto weight = [&](int odd) { return has_weights(k) ? first[weight_offset(8 * k + odd, e)] : 0; };
      const SplitPair pair(weight(0), weight(1));
      fn_[e][k][0] = pair.high;
      fn_[e][k][1] = pair.low;
    }
  }

  __device__ __forceinline__ void multiply(BackwardSlot (&tile)[kTile], const SplitTerms* split,
                                           const MixedStreams* mixed) {
    const auto values_of = [&](int t) {
      return (kMixes ? mixed[t].rows : tile[t].sources)[stream_][piece()];
    };
    const Piece values[2] = {values_of(g_), values_of(g_ + 8)};
    float sums[4][4];
    start_sums(tile, values, sums);
    uint32_t columns[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      columns[i / 4][i % 4] = transpose_8x8(values[i % 4 / 2].words[i / 4 * 2 + i % 2]);
    const SplitTerms& own = split[lane_id() % kTile];
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      // Four matrices: the high parts of 8 terms for tokens 0 to 7 and 8 to 15, then their low parts.
      const uint32_t* row = (lane_id() < kTile ? own.high : own.low) + 4 * k;
      uint32_t terms[4];
      load_matrices<false>(terms, row);
      const uint32_t swapped[4] = {terms[2], terms[3], terms[0], terms[1]};
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        mma_bfloat16(sums[e], swapped, fn_[e][k][0], fn_[e][k][1]);
        mma_bfloat16(sums[e], terms, fn_[e][k][0], fn_[e][k][1]);
      }
      load_matrices<true>(terms, row);
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        mma_bfloat16(grad_fn_[m][k], columns[m], terms[2], terms[3]);
        mma_bfloat16(grad_fn_[m][k], columns[m], terms[0], terms[1]);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      tile[g_ + 8 * half].through[stream_][piece()] =
          Piece::generate([&](int i) { return sums[i / 2][2 * half + i % 2]; });
  }

  __device__ __forceinline__ void store_fn_gradient() const {
    float* first = task_.fn_partial(chunk_.index, 2 * q_, stream_) + first_column();
#pragma unroll
    for (int i = 0; i < 2 * 3 * 4; ++i) {
      const int m = i / 12, k = i / 4 % 3, c = i % 4;
      if (has_weights(k)) first[weight_offset(8 * k + c % 2, 2 * m + c / 2)] = grad_fn_[m][k][c];
    }
  }

 private:
  __device__ __forceinline__ int piece() const { return first_piece_ + q_; }
  // Of fn, a lane has position g of each 8-column matrix, in rows 8k + 2q and the next.
  __device__ __forceinline__ int first_column() const {
    return chunk_.span * kSpan + (first_piece_ + g_ / 2) * 8 + g_ % 2;
  }
  __device__ __forceinline__ int weight_offset(int row, int e) const {
    return row * 4 * task_.shape.hidden + 2 * e;
  }
  __device__ __forceinline__ bool has_weights(int k) const {
    return 8 * k + 2 * q_ < task_.gates.rows && first_column() < task_.shape.hidden;
  }

  // What the residual's gradient has besides the product with fn.
  __device__ __forceinline__ void start_sums(const BackwardSlot (&tile)[kTile], const Piece (&values)[2],
                                             float (&sums)[4][4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const BackwardSlot& slot = tile[g_ + 8 * half];
      const Piece collapsed = slot.collapsed[piece()];
      const Piece through = task_.grad_through.rows ? slot.through[stream_][piece()] : Piece{};
      const float weight = slot.terms[task_.gates.rows + stream_];
      const float gain = slot.terms[task_.gates.rows + 4];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        sums[i / 2][2 * half + i % 2] = fmaf(gain, values[half][i], fmaf(weight, collapsed[i], through[i]));
    }
  }

  const MhcPreBackwardTask& task_;
  const Chunk& chunk_;
  const int g_;
  const int q_;
  const int stream_;
  const int first_piece_;
  uint32_t fn_[4][3][2];
  float grad_fn_[2][3][4] = {};
};

template <bool kMixes, bool kFlat>
__global__ void __launch_bounds__(kThreads, 1)
    columns_kernel(const __grid_constant__ MhcPreBackwardTask task) {
  extern __shared__ uint4 shared[];
  auto& memory = *reinterpret_cast<Memory*>(shared);
  const Chunk chunk(task);
  const int warp = warp_id();
  const int tiles = static_cast<int>(ceil_div(chunk.end - chunk.begin, kTile));
  const TokenSteps<kMixes> steps(task, chunk);
  Products<kMixes> products(task, chunk, warp);
  const auto token = [&](int i) { return chunk.begin + int64_t{i} * kTile + warp; };
  Fetcher<kMixes, kFlat> fetcher(task, chunk, token(0));
  const auto fetch = [&](unsigned i) {
    fetcher.fetch(memory.ring[i % kRing][warp], token(i), token(i) < chunk.end);
    commit_copies();
  };
  await_inputs();
#pragma unroll 1
  for (int i = 0; i < kRing; ++i) fetch(i);
  products.load_weights();
  for (unsigned i = 0; i < tiles; ++i) {
    auto& tile = memory.ring[i % kRing];
    await_copies<kRing - 1>();
    __syncwarp();
    steps.prepare(tile[warp], memory.split[warp], memory.mixed[warp]);
    __syncthreads();
    products.multiply(tile, memory.split, memory.mixed);
    __syncthreads();
    if (token(i) < chunk.end) steps.finish(tile[warp], token(i));
    __syncwarp();
    fetch(i + kRing);
  }
  await_copies<0>();
  products.store_fn_gradient();
}

}  // namespace

void launch_tuned_columns(const Context& context, const MhcPreBackwardTask& task) {
  const MhcPostTask& update = task.update.forward;
  const bool flat = task.residual.rows.is_flat() && task.grad_through.rows.is_flat() &&
                    task.grad_collapsed_rows.is_flat() && update.residual.rows.is_flat() &&
                    update.x.is_flat();
  const auto mixing = flat ? columns_kernel<true, true> : columns_kernel<true, false>;
  const auto plain = flat ? columns_kernel<false, true> : columns_kernel<false, false>;
  launch(context, task.mixes ? mixing : plain,
         {task.chunks * ceil_div(task.shape.hidden, kSpan), kThreads, sizeof(Memory)}, task);
}

}  // namespace moesaic::cuda
