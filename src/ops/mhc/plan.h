// Which hyper-connection kernels run, on what tiles, and with how much scratch memory.
#pragma once

#include "cuda/runtime/device.h"
#include "ops/mhc/shape.h"

namespace moesaic {

// Whether the products take the streams in their own dtype. Otherwise they are in TF32.
// This shows in the bits, so it depends on neither the number of tokens nor the strides.
inline bool uses_16_bit_mma(const MhcShape& shape) {
  return size_of(shape.dtype) == 2 && shape.streams == 4 && shape.has_whole_vectors() &&
         shape.hidden <= 32768;
}

// The stream count that the kernels without products are specialized for, or 0 for those that take any shape.
inline int specialized_streams(const MhcShape& shape) {
  const int n = shape.streams;
  return shape.has_whole_vectors() && (n == 2 || n == 4 || n == 8) ? n : 0;
}

// The projection is a matrix product with K = n H, split into slices of columns whose sums are added in a
// fixed order. The slices depend on the shape of a token alone. A split-K group is one block for each slice.
struct MhcForwardPlan {
  // Tf32 and Mma are a projection kernel and then a collapse kernel. SinglePass has the bits of Mma.
  enum class Kernel : uint8_t { Tf32, Mma, SinglePass };

  static constexpr int kTile = 8;           // tokens that Mma and SinglePass project at once
  static constexpr int kSliceWidth = 256;   // the weights of that many columns fill a block's registers
  static constexpr int kExchangeSlots = 8;  // tiles that a split-K group of the single pass has in flight
  static constexpr int kExchangeWords = kExchangeSlots * kTile * 32;  // for each block

  static constexpr int kTf32MaxRowTiles = 5;  // of 8 rows of fn, in one block

  Kernel kernel;
  int slices;
  int groups;       // split-K groups, which take the tiles in turn; not for Tf32
  int row_parts;    // blocks that divide the rows of fn among them, for the same slice and tiles
  bool few_tokens;  // for Tf32: its tiles are as small as can be, to spread the fetching of fn

  int64_t partial_sums(int64_t tokens, int rows) const {
    return kernel == Kernel::SinglePass ? 0 : tokens * slices * (rows + 1);
  }
  int64_t exchange_words() const {
    return kernel == Kernel::SinglePass ? int64_t{groups} * slices * kExchangeWords : 0;
  }
  int64_t counters() const { return kernel == Kernel::SinglePass ? groups + 1 : 0; }
};

// For `rows` rows of fn. A call that `collapses` nothing reads the residual once without the single pass.
MhcForwardPlan plan_mhc_forward(const MhcShape& shape, int rows, bool collapses,
                                const gpu::DeviceInfo& device);

// The collapse kernel has a block for each token, with one warp for Sinkhorn and these, which take the slices
// in turn. Neither their number nor the next plan shows in the bits.
inline constexpr int kMinCollapseWarps = 3;
constexpr int max_collapse_warps(int specialized) {
  return specialized == 2 || specialized == 4 ? 31 : 15;  // more streams need more registers
}
int plan_mhc_collapse_warps(const MhcShape& shape, const gpu::DeviceInfo& device);

struct MhcPostCollapsePlan {
  static constexpr int kMaxWarps = 16;

  int cluster;  // blocks that share a token
  int warps;    // of each
};

MhcPostCollapsePlan plan_mhc_post_collapse(const MhcShape& shape, const gpu::DeviceInfo& device);

// The gradient of fn is a sum over tokens, taken in chunks whose partial sums are added afterwards.
struct MhcBackwardPlan {
  // The 16-bit kernel's tokens and columns at a time, and the shared memory that it needs.
  static constexpr int kTile = 16;
  static constexpr int kMmaSpan = 128;
  static constexpr int kMmaSharedBytes = 160 << 10;
  static constexpr int kCudaGateRun = 32;

  bool mma_16_bit;
  bool scales_terms;  // into float16's range, for which it needs their peaks in each run
  int gate_run;       // tokens whose gate terms the kernel adds into the first one's
  int64_t chunk_tokens;
  int64_t chunks;
  // These three are for the 16-bit kernel. After the long chunks, of `chunk_tokens`, it may have short ones.
  int64_t long_chunks;
  int64_t short_chunk_tokens;
  int64_t spans;

  MOESAIC_HOST_DEVICE int64_t chunk_begin(int64_t chunk) const {
    const int64_t long_ones = smaller(chunk, long_chunks);
    return long_ones * chunk_tokens + (chunk - long_ones) * short_chunk_tokens;
  }
};

MhcBackwardPlan plan_mhc_backward(const MhcShape& shape, const gpu::DeviceInfo& device);
MhcBackwardPlan plan_mhc_backward_on_cpu(const MhcShape& shape);

// The gradient of norm_weight is a sum over tokens too. A block or a thread adds up a run of this many.
int64_t plan_mhc_norm_run(const MhcShape& shape, const gpu::DeviceInfo& device);
inline constexpr int kMhcNormBlocks = 3;  // that a multiprocessor holds
inline constexpr int64_t kMhcMaxNormRun = 64;
inline constexpr int64_t kMhcNormRunOnCpu = 8;

}  // namespace moesaic
