// The consumers of the wgmma kernel for many rows of e4m3.
//
// Here b is wgmma's 64-row operand: each of the two warpgroups takes 64 rows, against the tile's four slices
// in two halves. A lane then needs two scales of rows for each step. The other way round it would need 32,
// and reading those costs shared memory as much time as the products themselves.
//
// A warp owns 16 whole rows of the tile. It stages them a slice at a time, so that eight lanes have a row's
// 64 values as 128-bit vectors. Under SwiGLU a row of the tile is one group of the next product's input, and
// is quantized here.
#pragma once

#include "ops/gemm/cuda/wgmma_epilogue.cuh"
#include "shared/cuda/codes.cuh"

namespace moesaic::gpu {

// Of each slice, as wgmma leaves them.
using SliceSums = float[kSliceRows / 2];

template <class T>
class WarpRows {
 public:
  __device__ __forceinline__ WarpRows(const Product& product, const Tile& tile, int first_n, uint4* buffer)
      : product_(product), tile_(tile), first_n_(first_n), buffer_(buffer) {}

  __device__ __forceinline__ void store(const SliceSums (&sums)[4]) const {
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      Vector<T> values[kOwnRows];
      transpose(values, sums[slice]);
      store(values, product_.out.data, product_.m, tile_.m + slice * kSliceRows, product_.m);
    }
  }

  __device__ __forceinline__ void activate(const SliceSums (&sums)[4]) const {
    const FusedSwiglu& swiglu = product_.swiglu;
    const int width = product_.m / 2;
    Vector<T> activated[2][kOwnRows];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int m = tile_.m + half * kSliceRows;
      Vector<T> gates[kOwnRows];
      Vector<T> ups[kOwnRows];
      transpose(gates, sums[2 * half]);
      transpose(ups, sums[2 * half + 1]);
      store(gates, product_.out.data, product_.m, m, width);
      store(ups, product_.out.data, product_.m, width + m, product_.m);
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i)
        activated[half][i] = gpu::activate({swiglu.limit}, gates[i], ups[i], 0);
      store(activated[half], swiglu.activated, width, m, width);
    }
    if (swiglu.codes == nullptr) return;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) quantize(activated[0][i], activated[1][i], own_n(i));
  }

 private:
  static constexpr int kOwnRows = 4;

  __device__ __forceinline__ int own_n(int index) const { return first_n_ + 4 * index + lane_id() / 8; }

  // The buffer has 16 rows of 8 vectors, swizzled by the row's number.
  __device__ __forceinline__ void transpose(Vector<T> (&to)[kOwnRows], const SliceSums& sums) const {
    const int lane = lane_id();
    __syncwarp();
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = pack_pair<T>(sums[8 * part + 2 * i], sums[8 * part + 2 * i + 1]);
      stmatrix_x4<false>(shared_address(buffer_ + lane % 16 * 8 + ((2 * part + lane / 16) ^ lane % 8)),
                         pairs);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = 4 * i + lane / 8;
      to[i] = Vector<T>::load(reinterpret_cast<const T*>(buffer_ + row * 8 + (lane ^ row) % 8));
    }
  }

  // To a matrix, if there is one, from column `first` on and before column `end`.
  __device__ __forceinline__ void store(const Vector<T> (&values)[kOwnRows], void* matrix, int width,
                                        int first, int end) const {
    const int m = first + lane_id() % 8 * 8;
    if (matrix == nullptr) return;
    T* to = static_cast<T*>(matrix) + int64_t{tile_.n.first + own_n(0)} * width + m;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i)
      store_if(own_n(i) < tile_.n.count && m < end, to + int64_t{4 * i} * width, values[i].words);
  }

  __device__ __forceinline__ void quantize(const Vector<T>& low, const Vector<T>& high, int n) const {
    const FusedSwiglu& swiglu = product_.swiglu;
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      largest = MaxKeepingNaN{}(largest, MaxKeepingNaN{}(fabsf(low[i]), fabsf(high[i])));
    const Encoding encoding{.pow2 = swiglu.pow2, .eps = swiglu.eps};
    const GroupScale scale = encoding.scale_for(reduce_lanes<8>(largest, MaxKeepingNaN{}));
    const int width = product_.m / 2;
    if (n >= tile_.n.count || tile_.m >= width) return;
    const int64_t first = int64_t{tile_.n.first + n} * width + tile_.m;
    encode(encoding, low, scale).store(swiglu.codes + first + lane_id() % 8 * 8);
    encode(encoding, high, scale).store(swiglu.codes + first + kSliceRows + lane_id() % 8 * 8);
    if (lane_id() % 8 == 0) swiglu.scales[first / kWeightBlock] = scale.scale;
  }

  const Product& product_;
  const Tile& tile_;
  int first_n_;
  uint4* buffer_;
};

template <class V>
class QuantizedConsumer {
 public:
  __device__ __forceinline__ QuantizedConsumer(const WgmmaArguments& arguments, const StageRing& ring,
                                               int index)
      : arguments_(arguments),
        product_(arguments.product),
        ring_(ring),
        index_(index),
        first_a_(ring.first_address()),
        first_b_(ring.first_address() + arguments.pipeline.b_offset + index * kSliceBytes) {}

  __device__ __forceinline__ void run(EpilogueStaging& staging) {
    for (;;) {
      ring_.wait_until_full();
      const Tile tile = ring_.read_tile();
      if (tile.group < 0) return;
      const bool has_rows = index_ * kSliceRows < tile.n.count;
      SliceSums sums[4] = {};
#pragma unroll 1
      for (int k = 0; k < tile.k.count; k += V::kStep) {
        ring_.acquire();
        if (has_rows) add_step(sums);
        __syncwarp();
        ring_.release<true>(ring_.stage.index, arguments_.cluster_size());
        ring_.advance();
      }
      if (has_rows) finish(sums, tile, staging);
      __syncwarp();
    }
  }

 private:
  static_assert(V::kTileSlices == 4 && V::kMaxN == 2 * kSliceRows);

  static __device__ __forceinline__ int warp() { return threadIdx.x / kWarp % 4; }
  __device__ __forceinline__ int first_n() const { return index_ * kSliceRows + warp() * 16; }

  // The tensor cores keep few bits of a sum of e4m3 products, so each step's is scaled and added in fp32. The
  // other consumer's products run meanwhile.
  __device__ __forceinline__ void add_step(SliceSums (&sums)[4]) const {
    const int offset = ring_.stage.index * arguments_.pipeline.stage_bytes;
    const float* scales = ring_.scales();
    const float* own = scales + scale_place(first_n() + lane_id() / 4);
    const float of_rows[2] = {own[0], own[scale_place(8)]};
    const auto of_slices = Vector<float, 4>::load(scales + V::kMaxN);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float run[kSliceRows];
      multiply_step<V::kDType, 2 * kSliceRows>(run, first_b_.after(offset),
                                               first_a_.after(offset + 2 * half * kSliceBytes));
      wgmma_wait<0>();
      pin_accumulators<kSliceRows>(run);
#pragma unroll
      for (int i = 0; i < kSliceRows; ++i) {
        const int slice = 2 * half + i / 32;
        sums[slice][i % 32] = fmaf(run[i], of_slices[slice] * of_rows[i / 2 % 2], sums[slice][i % 32]);
      }
    }
  }

  // Each lane loads two of a slice's 64. Adding a bias of zero still turns -0 into 0, as the other kernels
  // do.
  __device__ __forceinline__ void add_bias(SliceSums& sums, const Tile& tile, int first_m) const {
    float own[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      own[i] = product_.bias_of(tile.group, min(first_m + 2 * lane_id() + i, product_.m - 1));
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float bias = product_.bias ? __shfl_sync(kAllLanes, own[i % 2], i / 2 * 4 + lane_id() % 4) : 0;
      sums[i / 2 * 4 + i % 2] += bias;
      sums[i / 2 * 4 + i % 2 + 2] += bias;
    }
  }

  __device__ __forceinline__ void finish(SliceSums (&sums)[4], const Tile& tile,
                                         EpilogueStaging& staging) const {
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) add_bias(sums[slice], tile, arguments_.slice_start(tile, slice));
    static_assert(sizeof(staging) >= 4 * 16 * kStepBytes);
    uint4* buffer = reinterpret_cast<uint4*>(&staging) + warp() * 16 * 8;
    const auto write = [&](const auto& rows) {
      product_.swiglu.mode == FusedSwiglu::Mode::Forward ? rows.activate(sums) : rows.store(sums);
    };
    if (product_.out.dtype == DType::Float16) return write(WarpRows<Half>(product_, tile, first_n(), buffer));
    write(WarpRows<BFloat16>(product_, tile, first_n(), buffer));
  }

  const WgmmaArguments& arguments_;
  const Product& product_;
  StageRing ring_;
  int index_;
  WgmmaOperand<true> first_a_;  // in the first stage
  WgmmaOperand<true> first_b_;
};

}  // namespace moesaic::gpu
