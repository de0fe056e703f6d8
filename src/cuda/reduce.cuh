// Reductions and scans over lanes, warps and blocks. Each adds in an order fixed by its width alone.
#pragma once

#include <type_traits>

#include "core/portable.h"

namespace moesaic::gpu {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;

__device__ __forceinline__ int lane_id() { return threadIdx.x % kWarp; }
// The shuffle tells the compiler that a warp agrees on it, which keeps what follows in uniform registers.
__device__ __forceinline__ int warp_id() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// On floats it ignores NaN.
struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

struct Min {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return min(a, b);
  }
};

struct MaxKeepingNaN {
  __device__ float operator()(float a, float b) const {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
};

// Every lane of each aligned run of kLanes lanes gets that run's result. The whole warp must call it.
template <int kLanes = kWarp, class T, class Op>
__device__ __forceinline__ T reduce_lanes(T value, Op op) {
  constexpr bool kHasRedux = kLanes == kWarp && std::is_integral_v<T> && sizeof(T) == 4;
  if constexpr (kHasRedux && std::is_same_v<Op, Sum>) {
    return __reduce_add_sync(kAllLanes, value);
  } else if constexpr (kHasRedux && std::is_same_v<Op, Max>) {
    return __reduce_max_sync(kAllLanes, value);
  } else if constexpr (kHasRedux && std::is_same_v<Op, Min>) {
    return __reduce_min_sync(kAllLanes, value);
  } else {
#pragma unroll
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      value = op(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
  }
}

// The same for a number of lanes known only at run time, which is rounded up to a power of two.
template <class T, class Op>
__device__ __forceinline__ T reduce_lanes(T value, Op op, int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance >= lanes) break;
    value = op(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <class T>
__device__ __forceinline__ T warp_inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value += before;
  }
  return value;
}

// The first lane whose running sum exceeds `point`, or kWarp if none does.
template <class T>
__device__ __forceinline__ int first_lane_past(T running_sum, T point) {
  return __popc(__ballot_sync(kAllLanes, running_sum <= point));
}

// Every thread gets the block's result. Zero must be neutral for `op`.
template <class T, class Op>
__device__ __forceinline__ T reduce_block(T value, Op op) {
  __shared__ T of_warp[kWarp];
  value = reduce_lanes(value, op);
  if (lane_id() == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = lane_id() < blockDim.x / kWarp ? of_warp[lane_id()] : T{};
  __syncthreads();
  return reduce_lanes(value, op);
}

template <class T>
struct Scanned {
  T before;
  T total;
};

template <class T>
__device__ __forceinline__ Scanned<T> block_exclusive_sum(T value) {
  __shared__ T of_warp[kWarp];
  const int warp = threadIdx.x / kWarp;
  const T through = warp_inclusive_sum(value);
  if (lane_id() == kWarp - 1) of_warp[warp] = through;
  __syncthreads();
  const T own = lane_id() < blockDim.x / kWarp ? of_warp[lane_id()] : T{};
  __syncthreads();
  const T warps = warp_inclusive_sum(own);
  return {__shfl_sync(kAllLanes, warps - own, warp) + (through - value),
          __shfl_sync(kAllLanes, warps, kWarp - 1)};
}

}  // namespace moesaic::gpu
