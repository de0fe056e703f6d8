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

// What a thread loads of a tile: one vector in each of kPasses rows, `pass_rows` apart, of which `count`
// values exist. These two ways are calls, so that the usual one keeps its registers.
struct OwnVectors {
  Span rows;  // from the thread's first
  int pass_rows;
  int column;
  int count;
  char* to;
};

constexpr int kPassBytes = kThreads * 16;

// Rows of codes are aligned, and have whole vectors.
template <class T, int kPasses, bool kAppliesScales>
__device__ __noinline__ void load_codes(const Factor& factor, int group, OwnVectors own) {
  Vector<uint8_t> codes[kPasses] = {};
  float scales[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    scales[pass] = 1;
    if (pass * own.pass_rows >= own.rows.count || own.count == 0) continue;
    const int source = factor.source(own.rows.first + pass * own.pass_rows);
    codes[pass] =
        Vector<uint8_t>::load(reinterpret_cast<const uint8_t*>(factor.row(group, source)) + own.column);
    if (kAppliesScales) scales[pass] = *factor.scale(group, source, own.column);
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass)
    widen_codes<T>(codes[pass], scales[pass]).store(reinterpret_cast<T*>(own.to + pass * kPassBytes));
}

__device__ __noinline__ void load_unaligned(const Factor& factor, int group, OwnVectors own, int passes) {
#pragma unroll 2
  for (int pass = 0; pass < passes; ++pass) {
    const bool present = pass * own.pass_rows < own.rows.count;
    const int source = present ? factor.source(own.rows.first + pass * own.pass_rows) : 0;
    const auto* from = reinterpret_cast<const Half*>(factor.row(group, source)) + own.column;
    Vector<Half>::load(from, present ? own.count : 0, false)
        .store(reinterpret_cast<Half*>(own.to + pass * kPassBytes));
  }
}

// One operand's kExtent x kDepth tile of each stage.
template <class T, int kExtent, int kDepth, bool kKMajor, bool kScaled>
class Operand {
 public:
  static constexpr int kRows = kKMajor ? kExtent : kDepth;
  static constexpr int kRowVectors = (kKMajor ? kDepth : kExtent) / 8;
  static constexpr int kBytes = kRows * kRowVectors * 16;

  __device__ Operand(const Factor& factor, int group, Span extent)
      : factor_(factor), group_(group), extent_(extent) {
    if constexpr (kKMajor && !kScaled) locate(extent, 0);
  }

  // Steps must come in order.
  __device__ __forceinline__ void load(char* tile, Span depth) {
    const Span rows = kKMajor ? extent_ : depth;
    const Span columns = kKMajor ? depth : extent_;
    const int count = clamped(columns.count - own_vector() * 8, 0, 8);
    const OwnVectors own{{rows.first + own_row(), rows.count - own_row()},
                         kPassRows,
                         columns.first + own_vector() * 8,
                         count,
                         tile + offset(own_row(), own_vector())};
    if (kScaled || factor_.is_quantized()) return load_codes<T, kPasses, !kScaled>(factor_, group_, own);
    if (!factor_.aligned) return load_unaligned(factor_, group_, own, kPasses);
    if constexpr (!kKMajor) locate(rows, columns.first);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool present = count > 0 && (kKMajor || pass * kPassRows < own.rows.count);
      cp_async_or_zero(shared_address(own.to) + pass * kPassBytes, from_[pass], present);
      from_[pass] += kDepth;
    }
  }

  // Where a lane's row lies among the 16 x 16 values at `first` of the extent and 0 of the depth. As mma's
  // left operand, their four 8 x 8 matrices go along the extent first, and as two right operands along the
  // depth.
  template <bool kIsLeft>
  static __device__ __forceinline__ int lane_offset(int first) {
    const int along_extent = first + lane_id() / (kIsLeft ? 8 : 16) % 2 * 8;
    const int along_depth = lane_id() / (kIsLeft ? 16 : 8) % 2 * 8;
    return kKMajor ? offset(along_extent + lane_id() % 8, along_depth / 8)
                   : offset(along_depth + lane_id() % 8, along_extent / 8);
  }

  // The 16 x 16 values that lie `further` along the extent and `k` along the depth from those.
  static __device__ __forceinline__ void fragment(uint32_t (&to)[4], const char* tile, int lane_offset,
                                                  int further, int k) {
    const int row = kKMajor ? further : k;
    const int vector = (kKMajor ? k : further) / 8;
    ldmatrix_x4<!kKMajor>(to,
                          tile + (lane_offset ^ vector % 8 * 16) + (row * kRowVectors + vector / 8 * 8) * 16);
  }

 private:
  static constexpr int kPassRows = kThreads / kRowVectors;
  static constexpr int kPasses = kRows / kPassRows;
  static_assert(kPassRows % 8 == 0, "a thread's swizzle must be the same in every pass");

  static __device__ __forceinline__ int own_row() { return threadIdx.x / kRowVectors; }
  static __device__ __forceinline__ int own_vector() { return threadIdx.x % kRowVectors; }
  static __device__ __forceinline__ int offset(int row, int vector) {
    return (row * kRowVectors + (vector ^ row % 8)) * 16;
  }

  // Rows past the end repeat the last. Along the extent they reach no result.
  __device__ __forceinline__ void locate(Span rows, int first_column) {
    int sources[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      sources[pass] = rows.first + min(own_row() + pass * kPassRows, rows.count - 1);
    if (factor_.is_gathered()) {
#pragma unroll
      for (int& source : sources) source = factor_.source(source);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      from_[pass] =
          reinterpret_cast<const T*>(factor_.row(group_, sources[pass])) + first_column + own_vector() * 8;
  }

  const Factor& factor_;
  int group_;
  Span extent_;
  const T* from_[kPasses] = {};
};

template <class T, const TileShape& kTile, bool kAKMajor, bool kBKMajor, bool kScaled>
class TileProduct {
 public:
  __device__ TileProduct(const Product& product, const Tile& tile, char* memory)
      : product_(product),
        tile_(tile),
        memory_(memory),
        a_(product.a, tile.group, {tile.m, product.m - tile.m}),
        b_(product.b, tile.group, tile.n),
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
  using A = Operand<T, kTile.m, kTile.k, kAKMajor, kScaled>;
  using B = Operand<T, kTile.n, kTile.k, kBKMajor, kScaled>;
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
    const int a_offset = A::template lane_offset<false>(m_);
    const int b_offset = B::template lane_offset<true>(n_);
#pragma unroll
    for (int k = 0; k < kTile.k; k += 16) {
      uint32_t a[kWarpM / 16][4];
#pragma unroll
      for (int j = 0; j < kWarpM / 16; ++j) A::fragment(a[j], stage, a_offset, 16 * j, k);
#pragma unroll
      for (int i = 0; i < kWarpN / 16; ++i) {
        uint32_t b[4];
        B::fragment(b, stage + A::kBytes, b_offset, 16 * i, k);
#pragma unroll
        for (int j = 0; j < kWarpM / 8; ++j)
          mma_m16n8k16<T>(sums[i][j], b, a[j / 2][j % 2 * 2], a[j / 2][j % 2 * 2 + 1]);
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
  for_each_tile(product, tiling, [&](const Tile& tile) { TileProduct(product, tile, mma_memory).run(); });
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
