// Which CUDA kernel computes a product, and in what tiles.
//
// Only the choice between tensor cores and fp32 arithmetic shows in a result, and it depends on the dtypes
// alone. For 16-bit operands mma.sync and wgmma give the same bits, since one accumulator walks k in order in
// both. For e4m3 they do not, so a card that has wgmma uses it at every row count.
#pragma once

#include "cuda/runtime/device.h"
#include "ops/gemm/product.h"

namespace moesaic::gpu {

// The operand that a cluster of two blocks loads once for both. Their tiles differ in the other one.
enum class Multicast : uint8_t { None, A, B };

struct Tiling {
  // Tiles are numbered in bands of this many along n, so that those in flight share their operands in L2.
  static constexpr int kBand = 12;

  int m_step;
  int m_tiles;
  // A group's n is cut into the fewest tiles of at most n_step, as evenly as multiples of `granule` allow.
  int n_step;
  int granule;
  Multicast multicast = Multicast::None;
};

// A block of the wgmma kernel. Each consumer warpgroup multiplies `slices` x 64 of a by up to `max_n` of b.
struct WgmmaShape {
  int slices;
  int max_n;
  int consumers;
  // Whether two consumers share each tile. Otherwise they take turns, and one stores while the other
  // multiplies.
  bool cooperative = false;
  int layers = 1;  // the steps of k in a stage. Several share the cost of its barriers

  constexpr int tile_slices() const { return cooperative ? slices * consumers : slices; }
  constexpr bool operator==(const WgmmaShape&) const = default;
};

inline constexpr int kSliceRows = 64;
inline constexpr int kGranule = 16;     // of the widths of wgmma that have a main loop
inline constexpr int kStepBytes = 128;  // of k, in a step
inline constexpr int kSliceBytes = kSliceRows * kStepBytes;
inline constexpr int kMaxStages = 16;

// Beside the stages: their barriers, and each consumer's buffer for its results.
constexpr int static_shared_bytes(int consumers) { return consumers == 1 ? 10 << 10 : 18 << 10; }

inline constexpr WgmmaShape kNarrowShape{1, 64, 1, false, 3};
inline constexpr WgmmaShape kNarrowQuantizedShape{1, 64, 1};
inline constexpr WgmmaShape kFewRowsShape{2, 64, 1};
inline constexpr WgmmaShape kPingPongShape{2, 192, 2};
inline constexpr WgmmaShape kCooperativeShape{2, 160, 2, true};
inline constexpr WgmmaShape kQuantizedShape{2, 128, 2, true};

// The rows of b that TMA loads for a tile: first in tall boxes, and then in short ones. The last may hold
// rows of the next group, which reach no result.
struct Boxes {
  int tall_rows;
  int rows;
};

// Each layer of a stage holds the slices of a, then b, and then for e4m3 their scales.
struct WgmmaPipeline {
  WgmmaShape shape;
  int slice_rows;  // those that are loaded, of the 64
  int b_capacity;
  int b_offset;
  int scales_offset;
  int layer_bytes;
  int stage_bytes;
  int stages;
  int shared_bytes;
  // The heights of the TMA boxes from which a tile's rows of b are put together. Rows outside a tensor map
  // cost more than real ones, so one tall box for every tile would be slow.
  int tall_box;
  int short_box;
  bool gathers;         // whether an operand comes by cp.async, after which wgmma needs a proxy fence
  bool streams_a;       // whether a is read once, and so need not stay in L2
  bool starts_early;    // whether the groups may be read before the PDL wait
  bool triggers_early;  // whether the next kernel may start at once, or only after the last load

  MOESAIC_HOST_DEVICE Boxes boxes_for(int n) const {
    Boxes boxes{};
    MOESAIC_NO_UNROLL
    while (boxes.tall_rows + tall_box - short_box < n) boxes.tall_rows += tall_box;
    MOESAIC_NO_UNROLL
    for (boxes.rows = boxes.tall_rows; boxes.rows < n;) boxes.rows += short_box;
    return boxes;
  }
};

// The tiles of the other two kernels: m, n and k.
struct TileShape {
  int m;
  int n;
  int k;

  constexpr bool operator==(const TileShape&) const = default;
};

inline constexpr TileShape kMmaFewRows{64, 32, 128};
inline constexpr TileShape kMmaQuantized{64, 64, 128};
inline constexpr TileShape kMmaLarge{128, 128, 64};
inline constexpr TileShape kFp32Small{4, 4, 2048};
inline constexpr TileShape kFp32Narrow{16, 8, 512};
inline constexpr TileShape kFp32Medium{32, 16, 256};
inline constexpr TileShape kFp32Large{64, 64, 32};

struct ProductPlan {
  enum class Kernel : uint8_t { Wgmma, Mma, Fp32 };

  Kernel kernel;
  DType dtype;  // of what is multiplied
  Tiling tiling;
  int64_t blocks;
  TileShape tile = {};
  WgmmaPipeline pipeline = {};
  // Whether blocks take their tiles from a counter. With fixed shares they drift apart, until they no longer
  // find each other's operands in L2, and a block that starts late on a busy card ends late.
  bool is_dynamic = false;
};

// The most tiles that any loads of the groups can make.
int64_t max_tiles(const Product& product, const Tiling& tiling);
bool runs_on_wgmma(const Product& product, const DeviceInfo& device);
// Whether the kernel of a grouped product that runs on wgmma can quantize SwiGLU's results.
bool can_quantize_results(const Product& product);
ProductPlan plan_product(const Product& product, const DeviceInfo& device);

}  // namespace moesaic::gpu
