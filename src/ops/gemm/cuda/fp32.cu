// The product in fp32 arithmetic, for operands that are fp32 or differ in their dtype.
//
// A sum has three levels, each in the order of k: runs of 32 products, spans of 32 runs, and the spans. That
// keeps the error of a long sum small, and lets the runs be computed side by side. So a small tile takes many
// runs in a step, each with threads of its own, and one thread for each result then adds them in order.
//
// All warps have the same role. They hold the next step's values in registers while they multiply. Shared
// memory holds a's rows and then b's, widened to fp32, as [row][run][36]. The sums of the runs, and at last
// the results, take their place.
#include "cuda/runtime/launch.cuh"
#include "ops/gemm/cuda/elements.cuh"
#include "ops/gemm/cuda/launchers.h"

namespace moesaic::gpu {
namespace {

constexpr int kRun = 32;
constexpr int kSpan = kRun * kRun;
// An odd number of 128-bit vectors, like a row's pitch, so that neighbours start in different banks.
constexpr int kRunPitch = kRun + 4;

constexpr int row_pitch(int depth) { return depth / kRun * kRunPitch | 4; }

// Four values along a row, of any dtype and alignment, and zeros after the first `count`.
__device__ __noinline__ Vector<float, 4> load_any(const Factor& factor, int group, int source, int column,
                                                  int count) {
  const char* row = factor.row(group, source);
  if (factor.is_quantized()) {
    return widen_codes<float>(Vector<uint8_t, 4>::load(reinterpret_cast<const uint8_t*>(row) + column),
                              *factor.scale(group, source, column));
  }
  return Vector<float, 4>::generate(
      [&](int i) { return i < count ? load_float(row, factor.matrix.dtype, column + i) : 0.F; });
}

// Four fp32 values, or four 16-bit ones in the first two words. It has no branch, after which the compiler
// would wait for them.
__device__ __forceinline__ Vector<float, 4> load_plain(const char* from, bool is_wide, bool is_narrow) {
  Vector<float, 4> held{};
  asm volatile(
      "{ .reg .pred wide, narrow; setp.ne.u32 wide, %5, 0; setp.ne.u32 narrow, %6, 0;"
      "@narrow ld.global.v2.u32 {%0, %1}, [%4]; @wide ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(held.words[0]), "+r"(held.words[1]), "+r"(held.words[2]), "+r"(held.words[3])
      : "l"(from), "r"(uint32_t{is_wide}), "r"(uint32_t{is_narrow}));
  return held;
}

// One operand's kExtent x kDepth values of each step. A plain one is aligned, and neither gathered nor
// quantized.
template <int kExtent, int kDepth, int kThreads, bool kPlain>
class Operand {
 public:
  __device__ Operand(const Factor& factor, int group, Span extent)
      : factor_(factor), group_(group), extent_(extent) {}

  // Plain values stay as they are until `put`, so nothing waits for them here.
  __device__ __forceinline__ void fetch(Span depth) {
    const Span rows = factor_.k_major ? extent_ : depth;
    const Span columns = factor_.k_major ? depth : extent_;
    const bool is_wide = factor_.matrix.dtype == DType::Float32;
    const int bytes = is_wide ? 4 : 2;
    const char* first = factor_.row(group_, rows.first) + columns.first * bytes;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int2 at = place(pass);
      const bool present = at.y < rows.count && at.x < columns.count;
      if constexpr (kPlain) {
        held_[pass] = load_plain(first + at.y * factor_.matrix.rows.stride + at.x * bytes, present && is_wide,
                                 present && !is_wide);
      } else {
        held_[pass] = {};
        if (present)
          held_[pass] = load_any(factor_, group_, factor_.source(rows.first + at.y), columns.first + at.x,
                                 columns.count - at.x);
      }
    }
  }

  __device__ __forceinline__ void put(float* tile) {
    if (kPlain && factor_.matrix.dtype == DType::BFloat16) widen<BFloat16>();
    if (kPlain && factor_.matrix.dtype == DType::Float16) widen<Half>();
    if (factor_.k_major) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass)
        held_[pass].store(tile + offset(place(pass).y, place(pass).x));
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kPasses; ++i)
        tile[offset(place(i / 4).x + i % 4, place(i / 4).y)] = held_[i / 4][i % 4];
    }
  }

 private:
  static constexpr int kPasses = kExtent * kDepth / 4 / kThreads;

  static __device__ __forceinline__ int offset(int row, int k) {
    return row * row_pitch(kDepth) + k / kRun * kRunPitch + k % kRun;
  }

  // The column and the row, in memory, of this thread's vector. Across k, a warp takes 16 rows by two
  // vectors, which are whole sectors and go to different banks.
  __device__ __forceinline__ int2 place(int pass) const {
    constexpr uint32_t kAcross = kExtent >= 8 ? 2 : 1;
    const uint32_t vector = pass * kThreads + threadIdx.x;
    if (factor_.k_major) return make_int2(vector % (kDepth / 4) * 4, vector / (kDepth / 4));
    return make_int2((vector / (kAcross * kDepth) * kAcross + vector % kAcross) * 4,
                     vector / kAcross % kDepth);
  }

  template <class T>
  __device__ __forceinline__ void widen() {
#pragma unroll
    for (auto& held : held_)
      held = Vector<float, 4>::generate([&](int i) { return unpack_half<T>(held.words[i / 2], i % 2); });
  }

  const Factor& factor_;
  int group_;
  Span extent_;
  Vector<float, 4> held_[kPasses];
};

// The two upper levels of one result's sum.
struct Total {
  float span = 0;
  float spans = 0;

  __device__ __forceinline__ void close_span() {
    spans += span;
    span = 0;
  }
};

// A thread computes kOwnM x kOwnN results of one run. They are interleaved with those of its neighbours.
template <const TileShape& kTile, int kOwnM, int kOwnN, bool kPlain = true>
class TileProduct {
  static constexpr int kRuns = kTile.k / kRun;
  static constexpr int kThreadsM = kTile.m / kOwnM;
  static constexpr int kThreadsN = kTile.n / kOwnN;
  static constexpr int kPitch = row_pitch(kTile.k);
  static constexpr int kResults = kTile.m * kTile.n;

 public:
  static constexpr int kThreads = kThreadsM * kThreadsN * kRuns;
  static constexpr int kBytes = 4 * larger((kTile.m + kTile.n) * kPitch, kRuns* kResults);

  __device__ TileProduct(const Product& product, const Tile& tile, float* memory)
      : product_(product),
        tile_(tile),
        memory_(memory),
        a_(product.a, tile.group, {tile.m, product.m - tile.m}),
        b_(product.b, tile.group, tile.n) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int k = -kTile.k; k < tile_.k.count; k += kTile.k) {
      if (k >= 0) {
        __syncthreads();
        a_.put(memory_);
        b_.put(memory_ + kTile.m * kPitch);
        __syncthreads();
      }
      const Span next{tile_.k.first + k + kTile.k, tile_.k.count - k - kTile.k};
      a_.fetch(next);
      b_.fetch(next);
      if (k >= 0) add_runs(k);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTotals; ++i) {
      const int result = kRuns == 1 ? own_result(i) : i * kThreads + threadIdx.x;
      if (result < kResults) memory_[result] = totals_[i].spans + totals_[i].span;
    }
    __syncthreads();
    store_tile<kTile.m, kTile.m>(product_, tile_, memory_);
    __syncthreads();
  }

 private:
  static constexpr int kTotals = ceil_div(kResults, kThreads);

  static __device__ __forceinline__ int own_m(int i) { return threadIdx.x % kThreadsM + i * kThreadsM; }
  static __device__ __forceinline__ int own_n(int j) {
    return threadIdx.x / kThreadsM % kThreadsN + j * kThreadsN;
  }
  static __device__ __forceinline__ int own_run() { return threadIdx.x / (kThreadsM * kThreadsN); }
  static __device__ __forceinline__ int own_result(int index) {
    return own_n(index / kOwnM) * kTile.m + own_m(index % kOwnM);
  }

  __device__ __forceinline__ void multiply(float (&sums)[kOwnN * kOwnM]) const {
    const float* run = memory_ + own_run() * kRunPitch;
#pragma unroll
    for (int k = 0; k < kRun; k += 4) {
      Vector<float, 4> a[kOwnM];
#pragma unroll
      for (int i = 0; i < kOwnM; ++i) a[i] = Vector<float, 4>::load(run + own_m(i) * kPitch + k);
#pragma unroll
      for (int j = 0; j < kOwnN; ++j) {
        const auto b = Vector<float, 4>::load(run + (kTile.m + own_n(j)) * kPitch + k);
#pragma unroll
        for (int term = 0; term < 4 * kOwnM; ++term) {
          float& sum = sums[j * kOwnM + term % kOwnM];
          sum = fmaf(a[term % kOwnM][term / kOwnM], b[term / kOwnM], sum);
        }
      }
    }
  }

  // Runs past the end of k are zeros, which change no sum.
  __device__ __forceinline__ void add_runs(int k) {
    float sums[kOwnN * kOwnM] = {};
    multiply(sums);
    if constexpr (kRuns > 1) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kOwnN * kOwnM; ++i) memory_[own_run() * kResults + own_result(i)] = sums[i];
      __syncthreads();
      if (threadIdx.x >= kResults) return;
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int i = 0; i < kTotals; ++i)
        totals_[i].span += kRuns == 1 ? sums[i] : memory_[run * kResults + i * kThreads + threadIdx.x];
      if (run + 1 != kRuns && (run + 1) % kRun != 0) continue;
      if ((k + (run + 1) * kRun) % kSpan != 0) continue;
#pragma unroll
      for (Total& total : totals_) total.close_span();
    }
  }

  const Product& product_;
  const Tile& tile_;
  float* memory_;
  Operand<kTile.m, kTile.k, kThreads, kPlain> a_;
  Operand<kTile.n, kTile.k, kThreads, kPlain> b_;
  Total totals_[kTotals];
};

template <class TileProduct>
__global__ void __launch_bounds__(TileProduct::kThreads)
    fp32_kernel(const __grid_constant__ Product product, const __grid_constant__ Tiling tiling) {
  extern __shared__ __align__(16) float fp32_memory[];
  for_each_tile(product, tiling, [&](const Tile& tile) { TileProduct(product, tile, fp32_memory).run(); });
}

template <class TileProduct>
void launch_tiles(const Context& context, const Product& product, const ProductPlan& plan) {
  launch(context, fp32_kernel<TileProduct>, {plan.blocks, TileProduct::kThreads, TileProduct::kBytes},
         product, plan.tiling);
}

}  // namespace

void launch_fp32(const Context& context, const Product& product, const ProductPlan& plan) {
  if (!product.is_plain()) return launch_tiles<TileProduct<kFp32Medium, 4, 4, false>>(context, product, plan);
  if (plan.tile == kFp32Small) return launch_tiles<TileProduct<kFp32Small, 1, 4>>(context, product, plan);
  if (plan.tile == kFp32Narrow) return launch_tiles<TileProduct<kFp32Narrow, 4, 2>>(context, product, plan);
  if (plan.tile == kFp32Medium) return launch_tiles<TileProduct<kFp32Medium, 4, 4>>(context, product, plan);
  launch_tiles<TileProduct<kFp32Large, 4, 8>>(context, product, plan);
}

}  // namespace moesaic::gpu
