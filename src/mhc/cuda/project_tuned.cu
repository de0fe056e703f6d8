// Mixes the streams and projects them on the tensor cores, with the weights held in registers.
//
// A block owns a slice of 256 columns of all four streams, and a team of blocks covers H. Tiles of 8 tokens
// pass through a ring in shared memory. Each of 8 projector warps first fetches, mixes and stores one token,
// in whole cache lines, and then multiplies 32 columns of all 8 tokens. Four publisher warps take turns to
// add up the warps' sums and announce the tile, because that announcement waits for the tile's stores to
// land.
#include "cuda/async.cuh"
#include "mhc/cuda/streams.cuh"

namespace moesaic::cuda {
namespace {

constexpr int kTile = MhcPreTask::kTile;
constexpr int kSlice = 256;
constexpr int kProjectors = 8;
constexpr int kPublishers = 4;
constexpr int kThreads = (kProjectors + kPublishers) * kWarp;
constexpr int kSums = 25;
using Piece = Vector<BFloat16>;

// Each publisher has two named barriers, shared with the projectors.
constexpr int kBarrierThreads = (kProjectors + 1) * kWarp;
__device__ __forceinline__ int sums_free(int tile) { return 1 + tile % kPublishers; }
__device__ __forceinline__ int sums_full(int tile) { return 1 + kPublishers + tile % kPublishers; }

// Either size is 64 bytes off a multiple of 128, so that two tokens' fragments fall in different banks.
template <bool kMixes>
struct TokenSlot {
  Piece streams[4][kWarp];
  float padding[16];
};
template <>
struct TokenSlot<true> {
  Piece streams[4][kWarp];
  Piece x[kWarp];
  float comb[16];
  float post[4];
  float padding[28];
};

template <bool kMixes>
struct Memory {
  // A deeper ring gains about 1%, and takes shared memory from the collapse.
  static constexpr int kRing = kMixes ? 3 : 4;
  TokenSlot<kMixes> ring[kRing][kTile];
  float sums[kPublishers][kProjectors][kTile * kSums];
};

// This block's share of the work.
struct Share {
  int slice;
  int team;
  int teams;
  int tiles;

  __device__ __forceinline__ explicit Share(const MhcPreTask& task)
      : slice(blockIdx.x % task.slices),
        team(blockIdx.x / task.slices),
        teams(gridDim.x / task.slices),
        tiles((static_cast<int>(ceil_div(task.shape.tokens, kTile)) - team + teams - 1) / teams) {}
  __device__ __forceinline__ int64_t tile(int i) const { return team + i * teams; }
};

template <bool kMixes>
class Projector {
 public:
  __device__ __forceinline__ Projector(const MhcPreTask& task, Memory<kMixes>& memory)
      : task_(task),
        memory_(memory),
        share_(task),
        warp_(warp_id()),
        column_(share_.slice * kSlice + lane_id() * 8) {}

  __device__ __forceinline__ void run() {
    for (int i = 0; i < kRing - 1; ++i) fetch(i);
    load_weights();
    for (int i = 0; i < share_.tiles; ++i) {
      await_copies<kRing - 2>();
      if constexpr (kMixes) mix(i);
      // Past this barrier the tile is whole, and nobody reads the tile before it any more.
      barrier_wait(sums_free(i), kBarrierThreads);
      fetch(i + kRing - 1);
      project(i);
      barrier_arrive(sums_full(i), kBarrierThreads);
    }
  }

 private:
  static constexpr int kRing = Memory<kMixes>::kRing;

  __device__ __forceinline__ void fetch(int i) {
    constexpr Reuse kReuse = kMixes ? Reuse::Never : Reuse::Soon;
    if (i < share_.tiles) {
      const int64_t token = min(share_.tile(i) * kTile + warp_, task_.shape.tokens - 1);
      const bool present = column_ < task_.shape.hidden;
      const int column = present ? column_ : 0;
      const Streams& source = kMixes ? task_.update.residual : task_.residual;
      const BFloat16* first = source.at<BFloat16>(token, 0) + column;
      auto& slot = memory_.ring[i % kRing][warp_];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        copy_async<kReuse>(&slot.streams[j][lane_id()], first + j * source.stride, present);
      if constexpr (kMixes) {
        copy_async<kReuse>(&slot.x[lane_id()], task_.update.x.at<BFloat16>(token) + column, present);
        const float* coefficients =
            lane_id() < 4 ? task_.update.comb + token * 16 + lane_id() * 4 : task_.update.post + token * 4;
        if (lane_id() < 5)
          copy_async<Reuse::Soon>(lane_id() < 4 ? slot.comb + lane_id() * 4 : slot.post, coefficients);
      }
    }
    commit_copies();
  }

  // Rows 0 to 7 of each matrix hold the high parts of eight rows of fn, and rows 8 to 15 their low parts.
  __device__ __forceinline__ void load_weights() {
    const int column = share_.slice * kSlice + warp_ * 32 + lane_id() % 4 * 8;
    float4 raw[3][8];
#pragma unroll
    for (int m = 0; m < 3; ++m) {
      const int row = m * 8 + lane_id() / 4;
      const bool present = row < task_.gates.rows && column < task_.shape.hidden;
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const float* from = task_.gates.fn + (row * 4 + k / 2) * task_.shape.hidden + column + k % 2 * 4;
        raw[m][k] = present ? *reinterpret_cast<const float4*>(from) : float4{};
      }
    }
#pragma unroll
    for (int i = 0; i < 3 * 8; ++i) {
      const float4 four = raw[i / 8][i % 8];
      const SplitPair first(four.x, four.y), second(four.z, four.w);
      uint32_t(&fragment)[4] = weights_[i / 8][i % 8];
      fragment[0] = first.high, fragment[1] = first.low, fragment[2] = second.high, fragment[3] = second.low;
    }
  }

  __device__ __forceinline__ void mix(int i) {
    __syncwarp();
    auto& slot = memory_.ring[i % kRing][warp_];
    const int64_t token = share_.tile(i) * kTile + warp_;
    const Piece x = slot.x[lane_id()];
    Piece streams[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) streams[j] = slot.streams[j][lane_id()];
    BFloat16* output =
        static_cast<BFloat16*>(task_.update.new_residual) + token * 4 * task_.shape.hidden + column_;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Piece mixed = TunedBuild::mix(task_.shape, x, streams, slot.post, slot.comb, j);
      if (column_ >= task_.shape.hidden) continue;
      slot.streams[j][lane_id()] = mixed;
      if (token < task_.shape.tokens) mixed.store(output + j * task_.shape.hidden);
    }
  }

  // Tokens are the columns of the product, so no token's sums see another's values.
  __device__ __forceinline__ void project(int i) {
    const int g = lane_id() / 4;
    const int q = lane_id() % 4;
    float sums[4][4] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Piece values = memory_.ring[i % kRing][g].streams[j][warp_ * 4 + q];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t b0 = values.words[2 * half], b1 = values.words[2 * half + 1];
#pragma unroll
        for (int m = 0; m < 3; ++m) mma_bfloat16(sums[m], weights_[m][2 * j + half], b0, b1);
        mma_bfloat16(sums[3], {b0, 0, b1, 0}, b0, b1);  // its diagonal is the sums of squares
      }
    }
    float* out = memory_.sums[i % kPublishers][warp_];
#pragma unroll
    for (int m = 0; m < 3; ++m) {
      out[2 * q * kSums + m * 8 + g] = sums[m][0] + sums[m][2];
      out[(2 * q + 1) * kSums + m * 8 + g] = sums[m][1] + sums[m][3];
    }
    if (q == g / 2) out[g * kSums + kSums - 1] = g % 2 == 0 ? sums[3][0] : sums[3][1];
  }

  const MhcPreTask& task_;
  Memory<kMixes>& memory_;
  const Share share_;
  const int warp_;
  const int column_;  // of the token that this warp fetches
  uint32_t weights_[3][8][4];
};

__device__ __forceinline__ void publish(const MhcPreTask& task,
                                        const float (&sums)[kPublishers][kProjectors][kTile * kSums],
                                        bool overlapped) {
  const Share share(task);
  const int width = task.gates.sums_width();
  const int own = lane_id() < task.gates.rows ? lane_id() : kSums - 1;
  for (int i = warp_id() - kProjectors; i < share.tiles; i += kPublishers) {
    barrier_arrive(sums_free(i), kBarrierThreads);
    barrier_wait(sums_full(i), kBarrierThreads);
    const int64_t first = share.tile(i) * kTile;
    const int count = static_cast<int>(min(task.shape.tokens - first, int64_t{kTile}));
    float* to = task.partials + (first * task.slices + share.slice) * width + lane_id();
#pragma unroll 2
    for (int t = 0; t < count; ++t) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kProjectors; ++warp) sum += sums[i % kPublishers][warp][t * kSums + own];
      if (lane_id() < width) to[t * task.slices * width] = sum;
    }
    __syncwarp();
    if (overlapped && lane_id() == 0) signal(task.arrivals + share.tile(i));
  }
}

// For few tokens, fetching the weights is the longest step, and this part of it overlaps the kernel before.
__device__ __forceinline__ void prefetch_weights(const MhcPreTask& task) {
  constexpr int kLinesPerRow = kSlice * sizeof(float) / 128;
  if (blockIdx.x >= task.slices) return;
  for (int line = threadIdx.x; line < task.gates.rows * 4 * kLinesPerRow; line += kThreads) {
    const int column = blockIdx.x * kSlice + line % kLinesPerRow * 32;
    if (column < task.shape.hidden)
      prefetch_to_l2(task.gates.fn + line / kLinesPerRow * task.shape.hidden + column);
  }
}

// On Hopper the block starts with few registers and moves the publishers' to the projectors, which leaves
// room on the multiprocessor for blocks of the collapse.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define MOESAIC_PROJECTION_BOUNDS __maxnreg__(120)
__device__ __forceinline__ void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 168;"); }
__device__ __forceinline__ void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 24;"); }
#else
#define MOESAIC_PROJECTION_BOUNDS __launch_bounds__(kThreads, 1)
__device__ __forceinline__ void take_registers() {}
__device__ __forceinline__ void give_registers() {}
#endif

template <bool kMixes>
__global__ void MOESAIC_PROJECTION_BOUNDS projection_kernel(const __grid_constant__ MhcPreTask task,
                                                            bool overlapped) {
  extern __shared__ uint4 shared[];
  auto& memory = *reinterpret_cast<Memory<kMixes>*>(shared);
  if (!overlapped) release_next_kernel();
  prefetch_weights(task);
  await_previous_kernel();
  // An overlapped collapse does not wait for this kernel, so it must not start before the one before has
  // ended.
  if (overlapped) release_next_kernel();
  if (threadIdx.x < kProjectors * kWarp) {
    take_registers();
    Projector<kMixes>(task, memory).run();
  } else {
    give_registers();
    publish(task, memory.sums, overlapped);
  }
}

}  // namespace

void launch_tuned_projection(const Context& context, const MhcPreTask& task, bool overlapped) {
  const int64_t teams = clamped<int64_t>(device_info(context).multiprocessors / task.slices, 1,
                                         ceil_div(task.shape.tokens, kTile));
  launch(context, task.mixes ? projection_kernel<true> : projection_kernel<false>,
         {.blocks = teams * task.slices,
          .threads = kThreads,
          .shared_bytes = task.mixes ? sizeof(Memory<true>) : sizeof(Memory<false>),
          .all_shared = true},
         task, overlapped);
}

}  // namespace moesaic::cuda
