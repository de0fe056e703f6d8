#include "ops/gemm/cuda_plan.h"

#include <tuple>

namespace moesaic::gpu {
namespace {

using Kernel = ProductPlan::Kernel;

int tiles_of(int64_t size, int step) { return static_cast<int>(ceil_div(size, step)); }

// Codes beside a 16-bit operand are dequantized to its dtype.
DType multiplied_dtype(const Product& product) {
  const DType a = product.a.matrix.dtype;
  const DType b = product.b.matrix.dtype;
  return product.a.is_quantized() ? b : promoted(a, b);
}

bool is_dense(const Product& product) {
  return !product.groups.given.offsets && !product.groups.given.counts;
}

// The n of a typical group that has rows.
int64_t expected_n(const Product& product) {
  const RowGroups& groups = product.groups.given;
  return product.sums_rows ? product.fixed : ceil_div(groups.rows, smaller(groups.count, groups.rows));
}

// Blocks stride over the tiles, whose number only the device knows.
ProductPlan plan_with(const Product& product, const DeviceInfo& device, Kernel kernel, TileShape tile) {
  const Tiling tiling{tile.m, tiles_of(product.m, tile.m), tile.n, tile.n};
  return {kernel, multiplied_dtype(product), tiling,
          smaller<int64_t>(max_tiles(product, tiling), 256 * int64_t{device.multiprocessors}), tile};
}

// The largest tiles that keep the card busy. The smaller ones take long steps of k, along the rows.
ProductPlan plan_fp32(const Product& product, const DeviceInfo& device) {
  const auto with = [&](TileShape tile) { return plan_with(product, device, Kernel::Fp32, tile); };
  const int64_t n = expected_n(product);
  if (!product.is_plain()) return with(kFp32Medium);
  if (with(kFp32Large).blocks >= device.multiprocessors && n > 24) return with(kFp32Large);
  if (product.sums_rows || !product.a.k_major || product.fixed < kFp32Narrow.k) return with(kFp32Medium);
  if (product.fixed >= kFp32Small.k / 2 &&
      (n <= kFp32Small.n || with(kFp32Small).blocks <= 2 * int64_t{device.multiprocessors}))
    return with(kFp32Small);
  return with(2 * with(kFp32Medium).blocks <= device.multiprocessors || n <= kFp32Narrow.n ? kFp32Narrow
                                                                                           : kFp32Medium);
}

ProductPlan plan_mma(const Product& product, const DeviceInfo& device) {
  const ProductPlan large = plan_with(product, device, Kernel::Mma, kMmaLarge);
  if (product.sums_rows) return large;
  if (expected_n(product) <= kMmaFewRows.n || 4 * large.blocks < device.multiprocessors)
    return plan_with(product, device, Kernel::Mma, kMmaFewRows);
  return large.dtype == DType::Float8E4M3 ? plan_with(product, device, Kernel::Mma, kMmaQuantized) : large;
}

struct WgmmaTile {
  WgmmaShape shape;
  int slice_rows;
  int n_step;
  Multicast multicast = Multicast::None;

  int m_step() const { return shape.tile_slices() * slice_rows; }
};

int granule_of(const Product& product, WgmmaShape shape) {
  return product.sums_rows || shape == kQuantizedShape ? kSliceRows : kGranule;
}

// The epilogue of kQuantizedShape writes only 128-bit vectors of 16-bit values.
bool suits_quantized_shape(const Product& product) {
  return product.out.dtype != DType::Float32 && product.m % 8 == 0 && is_aligned(product.out.data);
}

// A rough count of the cycles of the busiest block, for a single group, with constants fitted on an H100. A
// step of k is bound by the tensor cores or by the shared memory that feeds them, and slows as L2 gets
// busier.
int64_t estimated_cycles(const Product& product, const WgmmaTile& tile, int multiprocessors) {
  constexpr int kL2BytesPerCycle = 4700;
  constexpr int kL2BytesPerAddedCycle = 12500;
  constexpr int kStoreCyclesPerRow = 28;
  constexpr int kClusterCycles = 125;
  const int64_t rows = product.groups.given.rows;
  const int m_sharers = tile.multicast == Multicast::A ? 2 : 1;
  const int n_sharers = tile.multicast == Multicast::B ? 2 : 1;
  const int64_t n_tiles = round_up(ceil_div(rows, tile.n_step), m_sharers);
  const int64_t tiles = n_tiles * round_up(tiles_of(product.m, tile.m_step()), n_sharers);
  const int64_t waves = ceil_div(tiles, multiprocessors);
  const int64_t n = round_up(ceil_div(rows, n_tiles), waves > 2 ? 1 : granule_of(product, tile.shape));
  const int64_t from_l2 =
      (tile.m_step() / m_sharers + smaller(n, rows) / n_sharers) * kStepBytes * ceil_div(tiles, waves);
  const int64_t multiply = tile.shape.tile_slices() * larger(2 * n, 128 + n);
  const int64_t step = larger(multiply, from_l2 / kL2BytesPerCycle) + from_l2 / kL2BytesPerAddedCycle;
  const int64_t steps = ceil_div(int64_t{product.fixed} * size_of(product.b.matrix.dtype), kStepBytes);
  const int64_t stores = tile.shape == kPingPongShape ? 1 : waves;
  return waves * steps * step + stores * kStoreCyclesPerRow * n * tile.shape.slices +
         (m_sharers * n_sharers - 1) * kClusterCycles;
}

// With one group the loads are known, so the tiles can be made to fill whole waves.
WgmmaTile dense_tile(const Product& product, int multiprocessors) {
  constexpr int kAttempts = 4;
  const int64_t rows = product.groups.given.rows;
  WgmmaTile best{};
  int64_t least = INT64_MAX;
  const auto consider = [&](WgmmaShape shape, int slice_rows) {
    int64_t n_tiles = ceil_div(rows, shape.max_n);
    for (int attempt = 0; attempt < kAttempts && n_tiles <= ceil_div(rows, granule_of(product, shape));
         ++attempt) {
      for (const Multicast multicast : {Multicast::None, Multicast::A, Multicast::B}) {
        const WgmmaTile tile{shape, slice_rows, tiles_of(rows, static_cast<int>(n_tiles)), multicast};
        const int64_t cycles = estimated_cycles(product, tile, multiprocessors);
        if (cycles < least) std::tie(best, least) = std::pair(tile, cycles);
      }
      n_tiles += 1 + n_tiles / (attempt == 0 ? 32 : 5);
    }
  };
  const bool is_quantized = product.b.is_quantized();
  for (int slice_rows = kSliceRows; slice_rows >= 16 && product.a.k_major; slice_rows /= 2)
    consider(is_quantized ? kNarrowQuantizedShape : kNarrowShape, slice_rows);
  consider(kFewRowsShape, kSliceRows);
  if (rows <= kFewRowsShape.max_n) return best;
  if (is_quantized && suits_quantized_shape(product)) consider(kQuantizedShape, kSliceRows);
  if (is_quantized) return best;
  consider(kPingPongShape, kSliceRows);
  consider(kCooperativeShape, kSliceRows);
  return best;
}

// An odd count leaves half of the last pair idle.
bool pairs_up(int64_t tiles) { return tiles % 2 == 0 || tiles > 8; }

// A gathered operand does not come by TMA, and so cannot be multicast.
WgmmaTile wgrad_tile(const Product& product, int multiprocessors) {
  const auto n_step = smaller<int64_t>(kPingPongShape.max_n, round_up(product.fixed, kSliceRows));
  WgmmaTile tile{kPingPongShape, kSliceRows, static_cast<int>(n_step)};
  const int64_t m_tiles = tiles_of(product.m, tile.m_step());
  const auto tiles_with = [&](int step) {
    return product.group_count() * m_tiles * tiles_of(product.fixed, step);
  };
  while (tile.n_step > kSliceRows && tiles_with(tile.n_step - kSliceRows) <= multiprocessors)
    tile.n_step -= kSliceRows;
  if (!product.b.is_gathered() && pairs_up(m_tiles)) {
    tile.multicast = Multicast::B;
  } else if (!product.a.is_gathered() && pairs_up(tiles_of(product.fixed, tile.n_step))) {
    tile.multicast = Multicast::A;
  }
  return tile;
}

// Cooperating consumers read the least from L2, but stop multiplying while they store. So they need a long k,
// unless the rows are gathered, which the pair of blocks cannot share, or the weights are read transposed.
WgmmaShape grouped_shape(const Product& product) {
  if (product.b.is_quantized()) return suits_quantized_shape(product) ? kQuantizedShape : kFewRowsShape;
  const int long_k = !product.a.k_major ? 1536 : product.b.is_gathered() ? 2048 : 4096;
  return product.fixed >= long_k && expected_n(product) > kPingPongShape.max_n ? kCooperativeShape
                                                                               : kPingPongShape;
}

WgmmaTile grouped_tile(const Product& product) {
  const int64_t n = expected_n(product);
  // Room for twice the usual load. A busier expert takes more tiles, which find its weights in L2.
  if (n <= 32) return {kFewRowsShape, kSliceRows, n <= 4 ? 16 : n <= 16 ? 32 : 64};
  const WgmmaShape shape = grouped_shape(product);
  WgmmaTile tile{shape, kSliceRows, shape.max_n};
  if (n < 128) return tile;
  if (shape != kCooperativeShape && !product.b.is_gathered() &&
      pairs_up(tiles_of(product.m, tile.m_step()))) {
    tile.multicast = Multicast::B;
  } else if (n > int64_t{shape.max_n} * (shape == kQuantizedShape ? 8 : 1)) {
    // An expert's last pair may be partly empty, which costs the most where rows come in steps of 64.
    tile.multicast = Multicast::A;
  }
  return tile;
}

WgmmaTile wgmma_tile(const Product& product, int multiprocessors) {
  if (product.sums_rows) return wgrad_tile(product, multiprocessors);
  return is_dense(product) ? dense_tile(product, multiprocessors) : grouped_tile(product);
}

WgmmaPipeline stages_for(const Product& product, const WgmmaTile& tile, const DeviceInfo& device) {
  constexpr int kSwizzleBytes = 1024;
  const int capacity = static_cast<int>(round_up(tile.n_step, granule_of(product, tile.shape)));
  WgmmaPipeline pipeline{tile.shape, tile.slice_rows, capacity};
  pipeline.b_offset = tile.m_step() * kStepBytes;
  pipeline.scales_offset = pipeline.b_offset + pipeline.b_capacity * kStepBytes;
  pipeline.layer_bytes = pipeline.scales_offset + (product.b.is_quantized() ? kSwizzleBytes : 0);
  pipeline.stage_bytes = tile.shape.layers * pipeline.layer_bytes;
  // wgmma reads all 64 rows of a slice, so the last stage needs room after it.
  const int spare = (kSliceRows - tile.slice_rows) * kStepBytes;
  const int reserved = static_shared_bytes(tile.shape.consumers) + spare;
  // In decoding, the next kernel's block fits beside this one, and gets ready meanwhile.
  const int half = device.shared_bytes / 2 - kSwizzleBytes - reserved;
  const bool shares =
      tile.shape.consumers == 1 && expected_n(product) == 1 && half >= 4 * pipeline.stage_bytes;
  pipeline.stages =
      smaller((shares ? half : device.shared_bytes - reserved) / pipeline.stage_bytes, kMaxStages);
  pipeline.shared_bytes = pipeline.stages * pipeline.stage_bytes + spare;
  return pipeline;
}

void choose_boxes(WgmmaPipeline& pipeline, const Product& product, int n_step) {
  const int64_t n = expected_n(product);
  const int rows = static_cast<int>(smaller<int64_t>(product.groups.given.rows, pipeline.b_capacity));
  if (is_dense(product)) {
    pipeline.tall_box = rows == n ? rows : larger(n_step / kGranule, 1) * kGranule;
    pipeline.short_box = smaller(rows, kGranule);
  } else {
    pipeline.tall_box = smaller(rows, n <= 32 ? 32 : 64);
    pipeline.short_box = smaller(rows, n <= 32 ? 8 : 16);
  }
}

Tiling tiling_of(const Product& product, const WgmmaTile& tile) {
  const int halves = product.swiglu.mode == FusedSwiglu::Mode::Forward ? 2 : 1;
  return {.m_step = tile.m_step() / halves,
          .m_tiles = tiles_of(product.m, tile.m_step()),
          .n_step = tile.n_step,
          .granule = granule_of(product, tile.shape),
          .multicast = tile.multicast};
}

ProductPlan plan_wgmma(const Product& product, const DeviceInfo& device) {
  const WgmmaTile tile = wgmma_tile(product, device.multiprocessors);
  const Tiling tiling = tiling_of(product, tile);
  const int64_t tiles = max_tiles(product, tiling);
  const int cluster = tiling.multicast == Multicast::None ? 1 : 2;
  const int64_t blocks = smaller<int64_t>(tiles, device.multiprocessors / cluster * cluster);
  WgmmaPipeline pipeline = stages_for(product, tile, device);
  choose_boxes(pipeline, product, tile.n_step);
  pipeline.gathers = product.a.is_gathered() || product.b.is_gathered();
  pipeline.streams_a = !product.sums_rows && expected_n(product) <= tile.n_step;
  pipeline.starts_early = product.groups.given.settled || is_dense(product);
  // Blocks that start beside others crowd onto some multiprocessors, which matters only if they have many
  // tiles.
  pipeline.triggers_early = is_dense(product) || tiles == blocks;
  const bool is_dynamic = product.next_tile != nullptr && tile.shape.consumers > 1 && tiles > 4 * blocks;
  return {Kernel::Wgmma, multiplied_dtype(product), tiling, blocks, {}, pipeline, is_dynamic};
}

// The gather counts vectors in 32 bits.
bool can_load(const Product& product, const Factor& factor) {
  const int64_t tokens = factor.is_gathered() ? product.groups.given.rows / factor.matrix.top_k : 0;
  return factor.aligned && tokens * (factor.matrix.rows.stride / 16) <= INT32_MAX;
}

}  // namespace

int64_t max_tiles(const Product& product, const Tiling& tiling) {
  const RowGroups& groups = product.groups.given;
  const int64_t m_tiles = round_up(tiling.m_tiles, tiling.multicast == Multicast::B ? 2 : 1);
  const int pair = tiling.multicast == Multicast::A ? 2 : 1;
  if (product.sums_rows) return groups.count * tiles_of(product.fixed, pair * tiling.n_step) * pair * m_tiles;
  const int64_t live = smaller(groups.count, groups.rows);
  return (live + (groups.rows - live) / (int64_t{pair} * tiling.n_step)) * pair * m_tiles;
}

bool runs_on_wgmma(const Product& product, const DeviceInfo& device) {
  const DType dtype = product.a.matrix.dtype;
  const bool has_work = product.m > 0 && product.fixed > 0 && product.groups.given.rows > 0;
  const bool can_store =
      product.a.is_quantized() || product.out.dtype == dtype || product.out.dtype == DType::Float32;
  return device.wgmma && has_work && can_store && dtype == product.b.matrix.dtype &&
         dtype != DType::Float32 && can_load(product, product.a) && can_load(product, product.b);
}

bool can_quantize_results(const Product& product) {
  return product.b.is_quantized() && grouped_tile(product).shape == kQuantizedShape;
}

ProductPlan plan_product(const Product& product, const DeviceInfo& device) {
  if (runs_on_wgmma(product, device)) return plan_wgmma(product, device);
  return multiplied_dtype(product) == DType::Float32 ? plan_fp32(product, device) : plan_mma(product, device);
}

}  // namespace moesaic::gpu
