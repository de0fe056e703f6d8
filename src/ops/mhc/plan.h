// Which hyper-connection kernels run, on what tiles, and with how much scratch memory.
#pragma once

#include "cuda/runtime/device.h"
#include "ops/mhc/shape.h"

namespace moesaic {

// This shows in the bits, so it depends on neither the number of tokens nor the strides.
inline bool uses_tensor_cores(const MhcShape& shape) {
  return shape.dtype == DType::BFloat16 && shape.streams == 4 && shape.has_whole_vectors() &&
         shape.hidden <= 12288;
}

// The projection is a matrix product with K = n H, split into slices of columns whose sums are added in a
// fixed order. The slices depend on the shape of a token alone. A split-K group is one block for each slice.
struct MhcForwardPlan {
  // Simt and Mma are a projection kernel and then a collapse kernel. SinglePass has the bits of Mma.
  enum class Kernel : uint8_t { Simt, Mma, SinglePass };

  static constexpr int kTile = 8;             // tokens that the tensor-core kernels project at once
  static constexpr int kMmaSliceWidth = 256;  // the weights of that many columns fill a block's registers
  static constexpr int kExchangeSlots = 8;    // tiles that a split-K group of the single pass has in flight
  static constexpr int kExchangeWords = kExchangeSlots * kTile * 32;  // for each block

  Kernel kernel;
  int slice_width;
  int slices;
  int groups;     // split-K groups, which take the tiles in turn; not for Simt
  int row_parts;  // for Mma: blocks that divide the rows of fn among them, for the same slice and tiles

  int64_t partial_sums(int64_t tokens, int rows) const {
    return kernel == Kernel::SinglePass ? 0 : tokens * slices * (rows + 1);
  }
  int64_t exchange_words() const {
    return kernel == Kernel::SinglePass ? int64_t{groups} * slices * kExchangeWords : 0;
  }
  int64_t counters() const { return kernel == Kernel::SinglePass ? groups : 0; }
};

// For `rows` rows of fn.
MhcForwardPlan plan_mhc_forward(const MhcShape& shape, int rows, const gpu::DeviceInfo& device);

// The gradient of fn is a sum over tokens, taken in chunks whose partial sums are added afterwards.
struct MhcBackwardPlan {
  // The tensor-core kernel's tokens and columns at a time, and the shared memory that it needs.
  static constexpr int kTile = 16;
  static constexpr int kMmaSpan = 128;
  static constexpr int kMmaSharedBytes = 160 << 10;
  static constexpr int kCudaGateRun = 32;

  bool tensor_cores;
  int gate_run;  // tokens whose gate terms the kernel adds into the first one's
  int64_t chunk_tokens;
  int64_t chunks;
  int64_t spans;  // of the tensor-core kernel
};

MhcBackwardPlan plan_mhc_backward(const MhcShape& shape, const gpu::DeviceInfo& device);
MhcBackwardPlan plan_mhc_backward_on_cpu(const MhcShape& shape);

}  // namespace moesaic
