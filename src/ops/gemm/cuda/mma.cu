// The portable tensor-core product: a multistage cp.async pipeline that feeds mma.sync.
//
// A block of four warps takes a tile at a time. All of them load, and each multiplies its own part of the
// tile, with b as mma's 16-row operand. Rows that are not aligned, and e4m3 codes, pass through registers on
// their way to shared memory. When both operands are codes they are widened exactly, and each step's sums are
// scaled and added in fp32. Codes beside a 16-bit operand are scaled as they are widened.
//
// Shared memory holds the stages, each a's tile and then b's as they lie in memory, with the 128-bit vectors
// of a row swizzled by its number. After the last step it holds the fp32 sums on their way out.
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/gemm/cuda/elements.cuh"
#include "ops/gemm/cuda/launchers.h"

namespace moesaic::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kSharedBytes = 96 << 10;

// One operand's kExtent x kDepth tile of each stage.
template <class T, int kExtent, int kDepth, bool kKMajor>
class Operand {
 public:
  static constexpr int kRows = kKMajor ? kExtent : kDepth;
  static constexpr int kRowVectors = (kKMajor ? kDepth : kExtent) / 8;
  static constexpr int kBytes = kRows * kRowVectors * 16;

  __device__ Operand(const Factor& factor, int group, Span extent, bool applies_scales)
      : factor_(factor), group_(group), extent_(extent), applies_scales_(applies_scales) {
    if constexpr (kKMajor) locate(extent);
  }

  __device__ __forceinline__ void load(char* tile, Span depth) {
    if constexpr (!kKMajor) locate(depth);
    const Span columns = kKMajor ? depth : extent_;
    const int vector = threadIdx.x % kRowVectors;
    const int count = clamped(columns.count - vector * 8, 0, 8);
    const int column = count > 0 ? columns.first + vector * 8 : 0;
    char* to = tile + offset(threadIdx.x / kRowVectors, vector);
    if (!factor_.aligned) return load_unaligned(to, kKMajor ? extent_ : depth, column, count);
    if (factor_.is_quantized()) return load_codes(to, column, count);
    const char* from = factor_.row(group_, 0) + column * int64_t{sizeof(T)};
    // The empty statement keeps the sum together, so that each row's address takes few instructions.
    asm("" : "+l"(from));
    const int64_t stride = factor_.matrix.rows.stride;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      cp_async_or_zero(shared_address(to) + pass * kPassBytes,
                       from + static_cast<uint32_t>(max(sources_[pass], 0)) * stride,
                       sources_[pass] >= 0 && count > 0);
    }
  }

  // The 16 x 16 values from `first` of the extent and `k` of the depth, in the order of mma's left operand.
  static __device__ __forceinline__ void fragment(uint32_t (&to)[4], const char* tile, int first, int k) {
    const int lane = lane_id();
    ldmatrix_x4<!kKMajor>(to,
                          tile + (kKMajor ? offset(first + lane % 16, k / 8 + lane / 16)
                                          : offset(k + lane % 8 + lane / 16 * 8, first / 8 + lane / 8 % 2)));
  }

 private:
  static constexpr int kPassRows = kThreads / kRowVectors;
  static constexpr int kPasses = kRows / kPassRows;
  static constexpr int kPassBytes = kThreads * 16;
  static_assert(kPassRows % 8 == 0, "a thread's swizzle must be the same in every pass");

  static __device__ __forceinline__ int offset(int row, int vector) {
    return (row * kRowVectors + (vector ^ row % 8)) * 16;
  }

  __device__ __forceinline__ int source_of(Span rows, int pass) const {
    const int row = threadIdx.x / kRowVectors + pass * kPassRows;
    return row < rows.count ? factor_.source(rows.first + row) : -1;
  }

  __device__ __forceinline__ void locate(Span rows) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) sources_[pass] = source_of(rows, pass);
  }

  // Rows of codes are aligned, and have whole vectors.
  __device__ __forceinline__ void load_codes(char* to, int column, int count) const {
    Vector<uint8_t> codes[kPasses] = {};
    float scales[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      scales[pass] = 1;
      if (sources_[pass] < 0 || count == 0) continue;
      codes[pass] = Vector<uint8_t>::load(
          reinterpret_cast<const uint8_t*>(factor_.row(group_, sources_[pass])) + column);
      if (applies_scales_) scales[pass] = *factor_.scale(group_, sources_[pass], column);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      widen_codes<T>(codes[pass], scales[pass]).store(reinterpret_cast<T*>(to + pass * kPassBytes));
  }

  __device__ __forceinline__ void load_unaligned(char* to, Span rows, int column, int count) const {
#pragma unroll 2
    for (int pass = 0; pass < kPasses; ++pass) {
      const int source = source_of(rows, pass);
      const T* from = reinterpret_cast<const T*>(factor_.row(group_, max(source, 0))) + column;
      Vector<T>::load(from, source < 0 ? 0 : count, false)
          .store(reinterpret_cast<T*>(to + pass * kPassBytes));
    }
  }

  const Factor& factor_;
  int group_;
  Span extent_;
  bool applies_scales_;
  int sources_[kPasses];  // negative for rows past the end, which become zeros
};

template <class T, const TileShape& kTile, bool kAKMajor, bool kBKMajor, bool kScaled>
class TileProduct {
 public:
  __device__ TileProduct(const Product& product, const Tile& tile, char* memory)
      : product_(product),
        tile_(tile),
        memory_(memory),
        a_(product.a, tile.group, {tile.m, product.m - tile.m}, !kScaled),
        b_(product.b, tile.group, tile.n, !kScaled),
        m_(warp_id() % kWarpsM * kWarpM),
        n_(warp_id() / kWarpsM * kWarpN) {}

  __device__ __forceinline__ void run() {
    const int steps = (tile_.k.count + kTile.k - 1) / kTile.k;
#pragma unroll 1
    for (int step = 1 - kStages; step < steps; ++step) {
      cp_async_wait<kStages - 2>();
      __syncthreads();
      if (const int ahead = step + kStages - 1; ahead < steps) {
        const Span depth{tile_.k.first + ahead * kTile.k, tile_.k.count - ahead * kTile.k};
        a_.load(stage(ahead), depth);
        b_.load(stage(ahead) + A::kBytes, depth);
      }
      cp_async_commit();
      if (step < 0 || n_ >= tile_.n.count) continue;
      if constexpr (kScaled) {
        multiply_and_scale(step);
      } else {
        multiply(sums_, stage(step));
      }
    }
    __syncthreads();
    store();
  }

 private:
  using A = Operand<T, kTile.m, kTile.k, kAKMajor>;
  using B = Operand<T, kTile.n, kTile.k, kBKMajor>;
  static constexpr int kStages = kSharedBytes / (A::kBytes + B::kBytes);
  static constexpr int kWarpsM = kTile.n > 32 ? 2 : 4;
  static constexpr int kWarpM = kTile.m / kWarpsM;
  static constexpr int kWarpN = kTile.n / (4 / kWarpsM);
  static constexpr int kPitch = kTile.m + 8;
  using Sums = float[kWarpN / 16][kWarpM / 8][4];

  __device__ __forceinline__ char* stage(uint32_t step) const {
    return memory_ + step % kStages * (A::kBytes + B::kBytes);
  }

  __device__ __forceinline__ void multiply(Sums& sums, const char* stage) const {
#pragma unroll
    for (int k = 0; k < kTile.k; k += 16) {
      uint32_t a[kWarpM / 16][4];
#pragma unroll
      for (int j = 0; j < kWarpM / 16; ++j) A::fragment(a[j], stage, m_ + 16 * j, k);
#pragma unroll
      for (int i = 0; i < kWarpN / 16; ++i) {
        uint32_t b[4];
        B::fragment(b, stage + A::kBytes, n_ + 16 * i, k);
#pragma unroll
        for (int j = 0; j < kWarpM / 8; ++j)
          mma_m16n8k16<T>(sums[i][j], b, a[j / 2][j % 2], a[j / 2][j % 2 + 2]);
      }
    }
  }

  // A step is one block of scales, and a tile lies within one block of the weight.
  __device__ __forceinline__ void multiply_and_scale(int step) {
    static_assert(kTile.k == kWeightBlock && kWeightBlock % kTile.m == 0);
    const float of_weight = *product_.a.scale(tile_.group, tile_.m, step * kTile.k);
    float scales[kWarpN / 8];
#pragma unroll
    for (int i = 0; i < kWarpN / 8; ++i) {
      const int row = tile_.n.first + min(n_ + 8 * i + lane_id() / 4, tile_.n.count - 1);
      scales[i] = *product_.b.scale(0, product_.b.source(row), step * kTile.k);
    }
    Sums run = {};
    multiply(run, stage(step));
    for_each_sum([&](int i, int j, int c) {
      sums_[i][j][c] = fmaf(run[i][j][c], of_weight * scales[2 * i + c / 2], sums_[i][j][c]);
    });
  }

  template <class Body>
  static __device__ __forceinline__ void for_each_sum(const Body& body) {
#pragma unroll
    for (int index = 0; index < kWarpN * kWarpM / kWarp; ++index)
      body(index / (kWarpM / 2), index / 4 % (kWarpM / 8), index % 4);
  }

  __device__ __forceinline__ void store() const {
    auto* staged = reinterpret_cast<float*>(memory_);
    float* own = staged + (n_ + lane_id() / 4) * kPitch + m_ + lane_id() % 4 * 2;
    for_each_sum([&](int i, int j, int c) {
      if (c % 2 == 0)
        *reinterpret_cast<float2*>(own + (16 * i + 4 * c) * kPitch + 8 * j) = {sums_[i][j][c],
                                                                               sums_[i][j][c + 1]};
    });
    __syncthreads();
    store_tile<kTile.m, kPitch>(product_, tile_, staged);
  }

  const Product& product_;
  const Tile& tile_;
  char* memory_;
  A a_;
  B b_;
  int m_;  // where the warp's part starts
  int n_;
  Sums sums_ = {};
};

template <class TileProduct>
__global__ void __launch_bounds__(kThreads, 2)
    mma_kernel(const __grid_constant__ Product product, const __grid_constant__ Tiling tiling) {
  extern __shared__ __align__(128) char mma_memory[];
  pdl_wait();
  pdl_trigger();
  TileScheduler scheduler(product, tiling);
  for (uint32_t number = blockIdx.x;; number += gridDim.x) {
    const Tile tile = scheduler.find(number);
    if (tile.group < 0) return;
    TileProduct(product, tile, mma_memory).run();
  }
}

using Kernel = void (*)(Product, Tiling);

template <class T, const TileShape& kTile, bool kAKMajor, bool kBKMajor = true, bool kScaled = false>
constexpr Kernel kKernel = mma_kernel<TileProduct<T, kTile, kAKMajor, kBKMajor, kScaled>>;

template <class T>
Kernel kernel_for(const Product& product, TileShape tile) {
  if (product.sums_rows) return kKernel<T, kMmaLarge, false, false>;
  if (product.a.k_major)
    return tile == kMmaLarge ? kKernel<T, kMmaLarge, true> : kKernel<T, kMmaFewRows, true>;
  return tile == kMmaLarge ? kKernel<T, kMmaLarge, false> : kKernel<T, kMmaFewRows, false>;
}

Kernel kernel_for(const Product& product, const ProductPlan& plan) {
  if (plan.dtype == DType::BFloat16) return kernel_for<BFloat16>(product, plan.tile);
  if (plan.dtype == DType::Float16) return kernel_for<Half>(product, plan.tile);
  return plan.tile == kMmaFewRows ? kKernel<Half, kMmaFewRows, true, true, true>
                                  : kKernel<Half, kMmaQuantized, true, true, true>;
}

}  // namespace

void launch_mma(const Context& context, const Product& product, const ProductPlan& plan) {
  launch(context, kernel_for(product, plan), {plan.blocks, kThreads, kSharedBytes}, product, plan.tiling);
}

}  // namespace moesaic::gpu
