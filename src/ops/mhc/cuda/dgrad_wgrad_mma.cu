// The gradients of the residual (dgrad) and of fn (wgrad) on the tensor cores, in one read of the residual. A
// block keeps 128 columns of fn and of its gradient in registers, for all four streams, while it walks a
// chunk of tokens.
//
// All 16 warps have the same three roles for each tile of 16 tokens. A warp fetches and prepares one token,
// in whole cache lines. Then it multiplies 32 columns of one stream for all tokens. Then it writes its token
// out.
//
// Shared memory is one `Memory`: kStages tiles filled by cp.async, and for the current tile the mixed streams
// and the projections' gradients, each split into two bfloat16 parts.
//
// Gradients often lie outside float16's range, so dgrad is in bfloat16 for float16 streams too. wgrad must be
// in the streams' type. For float16 it has a second copy of the projections' gradients, in which each row of
// fn is scaled to suit its largest in the chunk.
//
// With kMixes this is the backward pass of mhc_post too. The mixed streams are made again from their sources,
// and their gradient never leaves shared memory.
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mma.cuh"
#include "ops/mhc/cuda/streams.cuh"

namespace moesaic::gpu {
namespace {

constexpr int kSpan = MhcBackwardPlan::kMmaSpan;
constexpr int kTile = MhcBackwardPlan::kTile;
constexpr int kThreads = kTile * kWarp;
constexpr int kStages = 3;
constexpr int kVectors = kSpan / 8;
constexpr int kRows = 24;
template <class T>
using Row = Vector<T>[kVectors];

// Each token's record is 64 bytes off a multiple of 128, so that two tokens' fragments fall in different
// banks.
template <class T>
struct BackwardSlot {
  Row<T> sources[5];  // the streams, then x
  Row<T> collapsed;
  Row<T> through[4];  // becomes the gradient of the streams that were projected
  float terms[32];
  Coefficients coefficients;
  float padding[28];
};

// A single cp.async of the warp fills each of these pairs of members, so they must be adjacent.
static_assert(offsetof(BackwardSlot<Half>, collapsed) == sizeof(BackwardSlot<Half>::sources));
static_assert(offsetof(BackwardSlot<Half>, coefficients) ==
              offsetof(BackwardSlot<Half>, terms) + sizeof(BackwardSlot<Half>::terms));

template <class T>
struct MixedStreams {
  Row<T> rows[4];
  float padding[16];
};

struct SplitTerms {
  uint32_t high[kRows / 2];
  uint32_t low[kRows / 2];
  uint32_t padding[4];  // for `ldmatrix_x4`, whose 8 tokens then cover all banks

  template <class T>
  __device__ __forceinline__ void set(int pair, const SplitPair<T>& parts) {
    high[pair] = parts.high;
    low[pair] = parts.low;
  }
  // With 4 k added, a lane's address for four matrices: the high parts of 8 terms for tokens 0 to 7 and 8 to
  // 15, then their low parts.
  static __device__ __forceinline__ const uint32_t* matrices(const SplitTerms (&tile)[kTile]) {
    const SplitTerms& own = tile[lane_id() % kTile];
    return lane_id() < kTile ? own.high : own.low;
  }
};

template <class T>
constexpr bool kScales = std::is_same_v<T, Half>;

template <class T>
struct Memory {
  BackwardSlot<T> stages[kStages][kTile];
  MixedStreams<T> mixed[kTile];
  SplitTerms split[kTile];
  SplitTerms scaled[kTile];
  alignas(8) HalfScale scales[kRows];
};
static_assert(sizeof(Memory<Half>) <= MhcBackwardPlan::kMmaSharedBytes);

struct Chunk {
  int span;
  int64_t index;
  int64_t begin;
  int64_t end;

  __device__ __forceinline__ explicit Chunk(const MhcPreBackwardProblem& problem) {
    const int spans = (problem.shape.hidden + kSpan - 1) / kSpan;
    span = blockIdx.x % spans;
    index = blockIdx.x / spans;
    begin = problem.plan.chunk_begin(index);
    end = min(problem.plan.chunk_begin(index + 1), problem.shape.tokens);
  }
};

// The scale of each row of fn, from the peaks of the runs that the chunk touches. A warp takes a row.
__device__ __forceinline__ void find_scales(const MhcPreBackwardProblem& problem, const Chunk& chunk,
                                            HalfScale (&scales)[kRows]) {
  constexpr int kRun = MhcBackwardPlan::kCudaGateRun;
  const int rows = problem.gates.rows;
  for (int row = threadIdx.x / kWarp; row < kRows; row += kTile) {
    float peak = 0;
    for (int64_t run = chunk.begin / kRun + lane_id(); run * kRun < chunk.end; run += kWarp)
      peak = fmaxf(peak, problem.term_peaks[run * rows + min(row, rows - 1)]);
    peak = reduce_lanes(peak, Max{});
    if (lane_id() == 0) scales[row] = HalfScale::of(peak);
  }
  __syncthreads();
}

// A warp's copies of its token of each tile. Each half of it takes a whole row, a vector to a lane.
template <class T, bool kMixes, bool kFlat>
class Producer {
 public:
  __device__ __forceinline__ Producer(const MhcPreBackwardProblem& problem, const Chunk& chunk, int64_t token)
      : problem_(problem),
        half_(lane_id() / kVectors),
        column_(chunk.span * kSpan + lane_id() % kVectors * 8) {
    point_at(token);
  }

  // Takes tokens kTile apart. One that is not `live` comes as zeros.
  __device__ __forceinline__ void fetch(BackwardSlot<T>& slot, int64_t token, bool live) {
    const bool present = live && column_ < problem_.shape.hidden;
    // A lane's vector of two rows is the same vector of one row twice as long.
    const auto own = [](Row<T>* rows) { return *rows + lane_id(); };
    constexpr int kPairBytes = 2 * sizeof(T);  // times a stream stride, this steps over two streams
    cp_async(own(slot.sources), streams_, present);
    cp_async(own(slot.sources + 2), streams_ + kPairBytes * source().stride, present);
    if (problem_.grad_through.rows) {
      cp_async(own(slot.through), through_, present);
      cp_async(own(slot.through + 2), through_ + kPairBytes * problem_.grad_through.stride, present);
    }
    if (kMixes || half_ == 1)
      cp_async(own(slot.sources + 4), single_, present && (takes_x() || problem_.grad_collapsed));
    if (is_coefficient() || lane_id() * 4 < problem_.terms_width())
      cp_async<Eviction::Normal>(slot.terms + lane_id() * 4, numbers_, live);
    kFlat ? advance() : point_at(token + kTile);
  }

 private:
  static constexpr int kTermVectors = 8;

  __device__ __forceinline__ const Streams& source() const {
    return kMixes ? problem_.update.forward.residual : problem_.residual;
  }
  __device__ __forceinline__ bool takes_x() const { return kMixes && half_ == 0; }
  __device__ __forceinline__ bool is_coefficient() const {
    return kMixes && lane_id() >= kTermVectors && lane_id() < kTermVectors + Coefficients::kVectors;
  }

  __device__ __forceinline__ void point_at(int64_t token) {
    const auto vector_of = [&](const T* row) { return reinterpret_cast<const char*>(row + column_); };
    streams_ = vector_of(source().template at<T>(token, half_));
    through_ = vector_of(problem_.grad_through.at<T>(token, half_));
    single_ =
        vector_of((takes_x() ? problem_.update.forward.x : problem_.grad_collapsed).template at<T>(token));
    numbers_ = is_coefficient()
                   ? Coefficients::vector(problem_.update.forward, token, lane_id() - kTermVectors)
                   : problem_.terms + token * problem_.terms_width() + lane_id() * 4;
  }

  __device__ __forceinline__ void advance() {
    streams_ += kTile * source().rows.stride;
    through_ += kTile * problem_.grad_through.rows.stride;
    single_ += kTile * (takes_x() ? problem_.update.forward.x.stride : problem_.grad_collapsed.stride);
    numbers_ += kTile * (lane_id() < kTermVectors       ? problem_.terms_width()
                         : lane_id() < kTermVectors + 4 ? 16
                                                        : 4);
  }

  const MhcPreBackwardProblem& problem_;
  const int half_;
  const int column_;
  const char* streams_;
  const char* through_;
  const char* single_;  // x, or the collapse's gradient
  const float* numbers_;
};

// A warp's work on one token, four columns to a lane.
template <class T, bool kMixes>
class TokenSteps {
 public:
  __device__ __forceinline__ TokenSteps(const MhcPreBackwardProblem& problem, const Chunk& chunk)
      : problem_(problem), chunk_(chunk), column_(chunk.span * kSpan + lane_id() * 4) {}

  __device__ __forceinline__ void prepare(const BackwardSlot<T>& slot, Memory<T>& memory, int warp) const {
    const int pair = min(lane_id(), kRows / 2 - 1);
    const float2 terms = reinterpret_cast<const float2*>(slot.terms)[pair];
    const bool present = 2 * pair < problem_.gates.rows;  // the head has only 4
    const float first = present ? terms.x : 0, second = present ? terms.y : 0;
    const SplitPair<BFloat16> parts(first, second);
    const SplitPair<Half> scaled(first * memory.scales[2 * pair].factor,
                                 second * memory.scales[2 * pair + 1].factor);
    if constexpr (kMixes) {
      const Coefficients weights = slot.coefficients;
      Four sources[5];
      load(slot.sources, sources);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        reinterpret_cast<Four*>(memory.mixed[warp].rows[j])[lane_id()] =
            StreamOps<T, 4>::mix(problem_.shape, sources[4], sources, weights.post, weights.comb, j);
    }
    if (lane_id() != pair) return;
    memory.split[warp].set(pair, parts);
    if (kScales<T>) memory.scaled[warp].set(pair, scaled);
  }

  __device__ __forceinline__ void finish(const BackwardSlot<T>& slot, int64_t token) const {
    const int hidden = problem_.shape.hidden;
    Four grads[4];
    Four results[5];
    load(slot.through, grads);
    if constexpr (kMixes) {
      const Coefficients weights = slot.coefficients;
      write_dots(slot, token);
#pragma unroll
      for (int i = 0; i < 5; ++i)
        results[i] =
            StreamOps<T, 4>::collapse(problem_.shape, grads, i < 4 ? weights.comb + 4 * i : weights.post);
    }
    if (column_ >= hidden) return;
    T* output = static_cast<T*>(problem_.grad_residual) + token * (4 * hidden) + column_;
#pragma unroll
    for (int i = 0; i < 4; ++i) (kMixes ? results : grads)[i].store(output + i * hidden);
    if (kMixes) results[4].store(static_cast<T*>(problem_.update.grad_x) + token * hidden + column_);
  }

 private:
  using Four = Vector<T, 4>;

  template <int kCount>
  static __device__ __forceinline__ void load(const Row<T>* rows, Four (&values)[kCount]) {
#pragma unroll
    for (int j = 0; j < kCount; ++j) values[j] = reinterpret_cast<const Four*>(rows[j])[lane_id()];
  }

  // Every source times every gradient: this span's share of the gradients of comb and post. Rows 0 to 4 and
  // columns 0 to 3 of the product take the first half of the span, rows 8 to 12 and columns 4 to 7 the
  // second.
  __device__ __forceinline__ void write_dots(const BackwardSlot<T>& slot, int64_t token) const {
    const int g = lane_id() / 4;
    const int q = lane_id() % 4;
    float dots[4] = {};
#pragma unroll
    for (int vector = 0; vector < kVectors / 2; vector += 4) {
      const Vector<T> early = slot.sources[min(g, 4)][vector + q];
      const Vector<T> late = slot.sources[min(g, 4)][kVectors / 2 + vector + q];
      const Vector<T> grads = slot.through[g % 4][g / 4 * kVectors / 2 + vector + q];
#pragma unroll
      for (int w = 0; w < 4; w += 2)
        mma_m16n8k16<T>(dots, {early.words[w], late.words[w], early.words[w + 1], late.words[w + 1]},
                        grads.words[w], grads.words[w + 1]);
    }
    const float2 sums{dots[0] + __shfl_down_sync(kAllLanes, dots[2], 2),
                      dots[1] + __shfl_down_sync(kAllLanes, dots[3], 2)};
    const int64_t at = chunk_.span * problem_.shape.tokens + token;
    float* to = g < 4 ? problem_.update.grad_comb + at * 16 + g * 4 : problem_.update.grad_post + at * 4;
    if (g < 5 && q < 2) reinterpret_cast<float2*>(to)[q] = sums;
  }

  const MhcPreBackwardProblem& problem_;
  const Chunk& chunk_;
  const int column_;
};

// A warp's two products, for 32 columns of one stream. Lane 4g + q holds 8 of them, for tokens g and g + 8,
// and word e of those 8 belongs to the e-th 8-column matrix.
template <class T, bool kMixes>
class Products {
 public:
  __device__ __forceinline__ Products(const MhcPreBackwardProblem& problem, const Chunk& chunk, int warp)
      : problem_(problem),
        chunk_(chunk),
        g_(lane_id() / 4),
        q_(lane_id() % 4),
        stream_(warp / 4),
        first_vector_(warp % 4 * 4) {}

  __device__ __forceinline__ void load_weights() {
    const float* first = problem_.gates.fn.floats() + problem_.shape.offset(2 * q_, stream_) + first_column();
#pragma unroll
    for (int i = 0; i < 4 * 3; ++i) {
      const int e = i / 3, k = i % 3;
      const auto weight = [&](int odd) { return has_weights(k) ? first[weight_offset(8 * k + odd, e)] : 0; };
      const SplitPair<BFloat16> pair(weight(0), weight(1));
      fn_[e][k][0] = pair.high;
      fn_[e][k][1] = pair.low;
    }
  }

  __device__ __forceinline__ void multiply(BackwardSlot<T> (&tile)[kTile], const Memory<T>& memory) {
    const auto values_of = [&](int t) {
      return (kMixes ? memory.mixed[t].rows : tile[t].sources)[stream_][vector()];
    };
    const Vector<T> values[2] = {values_of(g_), values_of(g_ + 8)};
    add_wgrad(values, SplitTerms::matrices(kScales<T> ? memory.scaled : memory.split));
    write_dgrad(tile, values, SplitTerms::matrices(memory.split));
  }

  // Lanes g and g ^ 1 have alternate columns. They trade two, so that each stores four adjacent ones.
  __device__ __forceinline__ void store_fn_gradient(const HalfScale (&scales)[kRows]) const {
    const bool odd = g_ % 2 != 0;
    float* first = problem_.fn_partial(chunk_.index, 2 * q_, stream_) + first_column() + (odd ? 3 : 0);
#pragma unroll
    for (int i = 0; i < 3 * 2; ++i) {
      const int k = i / 2, r = i % 2;
      const float unscale = kScales<T> ? scales[8 * k + 2 * q_ + r].inverse() : 1;
      Vector<float, 4> four;
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float low = grad_fn_[0][k][2 * e + r] * unscale, high = grad_fn_[1][k][2 * e + r] * unscale;
        const float traded = __shfl_xor_sync(kAllLanes, odd ? low : high, 4);
        four.words[2 * e] = __float_as_uint(odd ? traded : low);
        four.words[2 * e + 1] = __float_as_uint(odd ? high : traded);
      }
      if (has_weights(k)) four.store(first + weight_offset(8 * k + r, 0));
    }
  }

 private:
  __device__ __forceinline__ void write_dgrad(BackwardSlot<T> (&tile)[kTile], const Vector<T> (&values)[2],
                                              const uint32_t* split) const {
    float sums[4][4];
    start_sums(tile, values, sums);
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      uint32_t terms[4];
      ldmatrix_x4<false>(terms, split + 4 * k);
      const uint32_t swapped[4] = {terms[2], terms[3], terms[0], terms[1]};
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        mma_m16n8k16(sums[e], swapped, fn_[e][k][0], fn_[e][k][1]);
        mma_m16n8k16(sums[e], terms, fn_[e][k][0], fn_[e][k][1]);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      tile[g_ + 8 * half].through[stream_][vector()] =
          Vector<T>::generate([&](int i) { return sums[i / 2][2 * half + i % 2]; });
  }

  __device__ __forceinline__ void add_wgrad(const Vector<T> (&values)[2], const uint32_t* split) {
    uint32_t columns[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      columns[i / 4][i % 4] = movmatrix_trans(values[i % 4 / 2].words[i / 4 * 2 + i % 2]);
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      uint32_t terms[4];
      ldmatrix_x4<true>(terms, split + 4 * k);
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        mma_m16n8k16<T>(grad_fn_[m][k], columns[m], terms[2], terms[3]);
        mma_m16n8k16<T>(grad_fn_[m][k], columns[m], terms[0], terms[1]);
      }
    }
  }

  __device__ __forceinline__ int vector() const { return first_vector_ + q_; }
  // Of fn, a lane has column g of each 8-column matrix, in rows 8k + 2q and the next.
  __device__ __forceinline__ int first_column() const {
    return chunk_.span * kSpan + (first_vector_ + g_ / 2) * 8 + g_ % 2;
  }
  __device__ __forceinline__ int weight_offset(int row, int e) const {
    return row * 4 * problem_.shape.hidden + 2 * e;
  }
  __device__ __forceinline__ bool has_weights(int k) const {
    return 8 * k + 2 * q_ < problem_.gates.rows && first_column() < problem_.shape.hidden;
  }

  // What the residual's gradient has besides the product with fn.
  __device__ __forceinline__ void start_sums(const BackwardSlot<T> (&tile)[kTile],
                                             const Vector<T> (&values)[2], float (&sums)[4][4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const BackwardSlot<T>& slot = tile[g_ + 8 * half];
      const Vector<T> collapsed = slot.collapsed[vector()];
      const Vector<T> through = problem_.grad_through.rows ? slot.through[stream_][vector()] : Vector<T>{};
      const float weight = slot.terms[problem_.gates.rows + stream_];
      const float gain = slot.terms[problem_.gates.rows + 4];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        sums[i / 2][2 * half + i % 2] = fmaf(gain, values[half][i], fmaf(weight, collapsed[i], through[i]));
    }
  }

  const MhcPreBackwardProblem& problem_;
  const Chunk& chunk_;
  const int g_;
  const int q_;
  const int stream_;
  const int first_vector_;
  uint32_t fn_[4][3][2];
  float grad_fn_[2][3][4] = {};
};

template <class T, bool kMixes, bool kFlat>
__global__ void __launch_bounds__(kThreads, 1)
    dgrad_wgrad_kernel(const __grid_constant__ MhcPreBackwardProblem problem) {
  extern __shared__ uint4 shared[];
  auto& memory = *reinterpret_cast<Memory<T>*>(shared);
  const Chunk chunk(problem);
  const int warp = warp_id();
  const int tiles = static_cast<int>(ceil_div(chunk.end - chunk.begin, kTile));
  const TokenSteps<T, kMixes> steps(problem, chunk);
  Products<T, kMixes> products(problem, chunk, warp);
  const auto token = [&](int i) { return chunk.begin + int64_t{i} * kTile + warp; };
  Producer<T, kMixes, kFlat> producer(problem, chunk, token(0));
  const auto fetch = [&](unsigned i) {
    producer.fetch(memory.stages[i % kStages][warp], token(i), token(i) < chunk.end);
    cp_async_commit();
  };
  pdl_trigger_and_wait();
#pragma unroll 1
  for (int i = 0; i < kStages; ++i) fetch(i);
  products.load_weights();
  if (kScales<T>) find_scales(problem, chunk, memory.scales);
  for (unsigned i = 0; i < tiles; ++i) {
    auto& tile = memory.stages[i % kStages];
    cp_async_wait<kStages - 1>();
    __syncwarp();
    steps.prepare(tile[warp], memory, warp);
    __syncthreads();
    products.multiply(tile, memory);
    __syncthreads();
    if (token(i) < chunk.end) steps.finish(tile[warp], token(i));
    __syncwarp();
    fetch(i + kStages);
  }
  cp_async_wait<0>();
  products.store_fn_gradient(memory.scales);
}

}  // namespace

void launch_mma_dgrad_wgrad(const Context& context, const MhcPreBackwardProblem& problem) {
  const MhcPostProblem& update = problem.update.forward;
  const bool flat = problem.residual.rows.is_flat() && problem.grad_through.rows.is_flat() &&
                    problem.grad_collapsed.is_flat() && update.residual.rows.is_flat() && update.x.is_flat();
  with_16_bit_type(problem.shape, [&](auto type) {
    using T = decltype(type);
    const auto mixing = flat ? dgrad_wgrad_kernel<T, true, true> : dgrad_wgrad_kernel<T, true, false>;
    const auto plain = flat ? dgrad_wgrad_kernel<T, false, true> : dgrad_wgrad_kernel<T, false, false>;
    launch(context, problem.mixes ? mixing : plain,
           {problem.plan.chunks * problem.plan.spans, kThreads, sizeof(Memory<T>)}, problem);
  });
}

}  // namespace moesaic::gpu
