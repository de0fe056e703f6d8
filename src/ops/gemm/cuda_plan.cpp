#include "ops/gemm/cuda_plan.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <tuple>

namespace moesaic::gpu {
namespace {

int tune(const char* key, int fallback) {  // TUNE
  const char* text = std::getenv("MOESAIC_TUNE");
  const char* at = text != nullptr ? std::strstr(text, key) : nullptr;
  return at != nullptr ? std::atoi(at + std::strlen(key)) : fallback;
}

using Kernel = ProductPlan::Kernel;

constexpr int kGranule = 16;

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

// The most tiles that any loads can make.
int64_t max_tiles(const Product& product, const Tiling& tiling) {
  const RowGroups& groups = product.groups.given;
  const int64_t m_tiles = round_up(tiling.m_tiles, tiling.multicast == Multicast::B ? 2 : 1);
  const int pair = tiling.multicast == Multicast::A ? 2 : 1;
  if (product.sums_rows) return groups.count * tiles_of(product.fixed, pair * tiling.n_step) * pair * m_tiles;
  const int64_t live = smaller(groups.count, groups.rows);
  return (live + (groups.rows - live) / (int64_t{pair} * tiling.n_step)) * pair * m_tiles;
}

// Blocks stride over the tiles, whose number only the device knows.
ProductPlan plan_with(const Product& product, const DeviceInfo& device, Kernel kernel, TileShape tile) {
  const Tiling tiling{tile.m, tiles_of(product.m, tile.m), tile.n, tile.n};
  return {kernel, multiplied_dtype(product), tiling,
          smaller<int64_t>(max_tiles(product, tiling), 256 * int64_t{device.multiprocessors}), tile};
}

// The largest tiles that keep the card busy.
ProductPlan plan_fp32(const Product& product, const DeviceInfo& device) {
  const ProductPlan large = plan_with(product, device, Kernel::Fp32, kFp32Large);
  const ProductPlan medium = plan_with(product, device, Kernel::Fp32, kFp32Medium);
  const ProductPlan small = plan_with(product, device, Kernel::Fp32, kFp32Small);
  if (!product.is_plain()) return medium;
  const TileShape all[] = {kFp32Small, kFp32Medium, kFp32Large, kFp32Narrow, kF4, kF5};
  if (tune("fp32=", -1) >= 0) return plan_with(product, device, Kernel::Fp32, all[tune("fp32=", 0)]);
  if (large.blocks >= device.multiprocessors && expected_n(product) > 24) return large;
  const bool is_long = !product.sums_rows && product.a.k_major && product.fixed >= kFp32Small.k / 2;
  return is_long && (expected_n(product) <= kFp32Small.n || small.blocks <= 4 * device.multiprocessors)
             ? small
             : medium;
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

WgmmaShape large_shape(const Product& product) {
  return product.b.is_quantized() ? kQuantizedShape : kPingPongShape;
}
WgmmaShape narrow_shape(const Product& product) {
  return product.b.is_quantized() ? kNarrowQuantizedShape : kNarrowShape;
}

// A rough count of the cycles of the busiest block, for a single group. A step of k is bound by the tensor
// cores, by what one multiprocessor can take in, by what L2 can give to all of them, or by its barriers.
int64_t estimated_cycles(const Product& product, const WgmmaTile& tile, int multiprocessors) {
  constexpr int kBlockBytesPerCycle = 56;
  constexpr int kL2BytesPerCycle = 3600;
  constexpr int kStageCycles = 300;
  constexpr int kClusterCycles = 500;
  const int64_t rows = product.groups.given.rows;
  const int m_sharers = tile.multicast == Multicast::A ? 2 : 1;
  const int n_sharers = tile.multicast == Multicast::B ? 2 : 1;
  const int64_t n_tiles = round_up(ceil_div(rows, tile.n_step), m_sharers);
  const int64_t tiles = n_tiles * round_up(tiles_of(product.m, tile.m_step()), n_sharers);
  const int64_t waves = ceil_div(tiles, multiprocessors);
  const int64_t n = waves > 2 ? ceil_div(rows, n_tiles) : round_up(ceil_div(rows, n_tiles), kGranule);
  const int64_t from_l2 =
      (tile.m_step() / m_sharers + smaller(n, rows) / n_sharers) * kStepBytes * ceil_div(tiles, waves);
  const int64_t step = std::max({tile.shape.tile_slices() * larger(2 * n, 128 + n),
                                 (tile.m_step() + n) * kStepBytes / kBlockBytesPerCycle,
                                 from_l2 / kL2BytesPerCycle, int64_t{kStageCycles / tile.shape.layers}});
  const int64_t steps = ceil_div(int64_t{product.fixed} * size_of(product.b.matrix.dtype), kStepBytes);
  const int64_t store = 12 * n * tile.shape.slices;
  return waves * steps * step + (tile.shape == kPingPongShape ? 1 : waves) * store +
         (m_sharers * n_sharers - 1) * kClusterCycles;
}

// With one group the loads are known, so the tiles can be made to fill whole waves.
WgmmaTile dense_tile(const Product& product, int multiprocessors) {
  const int64_t rows = product.groups.given.rows;
  WgmmaTile best{};
  int64_t least = INT64_MAX;
  const auto consider = [&](WgmmaShape shape, int slice_rows) {
    int64_t n_tiles = ceil_div(rows, shape.max_n);
    for (int attempt = 0; attempt < 6 && n_tiles <= ceil_div(rows, kGranule); ++attempt) {
      for (const Multicast multicast : {Multicast::None, Multicast::A, Multicast::B}) {
        const WgmmaTile tile{shape, slice_rows, tiles_of(rows, static_cast<int>(n_tiles)), multicast};
        const int64_t cycles = estimated_cycles(product, tile, multiprocessors);
        if (cycles < least) std::tie(best, least) = std::pair(tile, cycles);
      }
      n_tiles += 1 + n_tiles / 64;
    }
  };
  if (rows <= 1024) consider(kFewRowsShape, kSliceRows);
  for (int slice_rows = kSliceRows; slice_rows >= 16 && product.a.k_major; slice_rows /= 2)
    consider(narrow_shape(product), slice_rows);
  consider(large_shape(product), kSliceRows);
  return best;
}

bool pairs_up(int64_t tiles) { return tiles % 2 == 0 || tiles > 8; }

WgmmaTile wgrad_tile(const Product& product, int multiprocessors) {
  WgmmaTile tile{
      kPingPongShape, kSliceRows,
      static_cast<int>(smaller<int64_t>(kPingPongShape.max_n, round_up(product.fixed, kSliceRows)))};
  const int64_t m_tiles = tiles_of(product.m, tile.m_step());
  while (tile.n_step > kSliceRows &&
         product.group_count() * m_tiles * tiles_of(product.fixed, tile.n_step - kSliceRows) <=
             multiprocessors)
    tile.n_step -= kSliceRows;
  // A gathered operand does not come by TMA, and so cannot be multicast.
  if (!product.b.is_gathered() && pairs_up(m_tiles)) {
    tile.multicast = Multicast::B;
  } else if (!product.a.is_gathered() && pairs_up(tiles_of(product.fixed, tile.n_step))) {
    tile.multicast = Multicast::A;
  }
  return tile;
}

WgmmaTile wgmma_tile(const Product& product, int multiprocessors) {
  if (product.sums_rows) return wgrad_tile(product, multiprocessors);
  if (is_dense(product)) return dense_tile(product, multiprocessors);
  const int64_t n = expected_n(product);
  // Room for twice the usual load. A busier expert takes more tiles, which find its weights in L2.
  if (n <= 32) return {kFewRowsShape, kSliceRows, n <= 4 ? 16 : n <= 16 ? 32 : 64};
  const WgmmaShape shape = large_shape(product);
  WgmmaTile tile{shape, kSliceRows, shape.max_n};
  if (n < 128) return tile;
  if (!product.b.is_gathered() && pairs_up(tiles_of(product.m, tile.m_step()))) {
    tile.multicast = Multicast::B;
  } else if (n > shape.max_n) {
    tile.multicast = Multicast::A;
  }
  return tile;
}

WgmmaPipeline pipeline_of(const Product& product, const WgmmaTile& tile, const DeviceInfo& device) {
  constexpr int kSwizzleBytes = 1024;
  WgmmaPipeline pipeline{
      tile.shape, tile.slice_rows,
      static_cast<int>(round_up(
          tile.n_step, product.b.is_gathered() && tile.n_step > kGranule ? 2 * kGranule : kGranule))};
  pipeline.b_offset = tile.m_step() * kStepBytes;
  pipeline.scales_offset = pipeline.b_offset + pipeline.b_capacity * kStepBytes;
  pipeline.layer_bytes = pipeline.scales_offset + (product.b.is_quantized() ? kSwizzleBytes : 0);
  pipeline.stage_bytes = tile.shape.layers * pipeline.layer_bytes;
  // wgmma reads all 64 rows of a slice, so the last stage needs room after it.
  const int spare = (kSliceRows - tile.slice_rows) * kStepBytes;
  const int reserved = static_shared_bytes(tile.shape.consumers) + spare;
  // With few rows, the next kernel's block fits beside this one, and fetches its weights meanwhile.
  const int half = device.shared_bytes / 2 - kSwizzleBytes - reserved;
  const bool shares = tune("half=", tile.shape.consumers == 1 && expected_n(product) <= 2 &&
                                        half >= 4 * pipeline.stage_bytes) != 0 &&
                      half >= 2 * pipeline.stage_bytes;
  pipeline.stages = smaller((shares ? half : device.shared_bytes - reserved) / pipeline.stage_bytes,
                            tune("stages=", kMaxStages));
  pipeline.shared_bytes = pipeline.stages * pipeline.stage_bytes + spare;
  pipeline.gathers = (product.a.is_gathered() || product.b.is_gathered()) && tune("fence=", 1) != 0;
  pipeline.streams_a = tune("stream=", !product.sums_rows && expected_n(product) <= tile.n_step) != 0;
  const RowGroups& groups = product.groups.given;
  pipeline.starts_early = (groups.settled || is_dense(product)) && tune("early=", 1) != 0;
  pipeline.triggers_early = tune("trig=", is_dense(product)) != 0;
  const int64_t n = expected_n(product);
  const int rows = static_cast<int>(smaller<int64_t>(groups.rows, pipeline.b_capacity));
  if (is_dense(product)) {
    pipeline.tall_box = rows == groups.rows ? rows : larger(tile.n_step / kGranule, 1) * kGranule;
    pipeline.short_box = smaller(rows, kGranule);
  } else {
    pipeline.tall_box = smaller(rows, n <= 2 ? 8 : n <= 32 ? 32 : 64);
    pipeline.short_box = smaller(rows, tune("short=", n <= 2 ? 1 : n <= 32 ? 8 : 16));
  }
  pipeline.flags = tune("flags=", 0);
  return pipeline;
}

ProductPlan plan_wgmma(const Product& product, const DeviceInfo& device) {
  WgmmaTile tile = wgmma_tile(product, device.multiprocessors);
  const bool g = product.a.is_gathered() || product.b.is_gathered();
  if (const int shape = tune(g ? "gshp=" : "shape=", -1); shape >= 0 && !product.sums_rows) {
    const WgmmaShape shapes[] = {narrow_shape(product), kFewRowsShape, large_shape(product),
                                 kCooperativeShape, kWideShape};
    tile = {shapes[shape], tune("rows=", 64), shapes[shape].max_n};
  }
  tile.n_step = tune(g ? "gstp=" : "step=", tile.n_step);
  tile.multicast = static_cast<Multicast>(tune(g ? "gcst=" : "cast=", static_cast<int>(tile.multicast)));
  const int halves = product.swiglu.mode == FusedSwiglu::Mode::Forward ? 2 : 1;
  Tiling tiling{tile.m_step() / halves, tiles_of(product.m / halves, tile.m_step() / halves), tile.n_step,
                product.sums_rows ? kSliceRows : kGranule};
  tiling.multicast = tile.multicast;
  tiling.band = tune("band=", tiling.band);
  const int cluster = tiling.multicast == Multicast::None ? 1 : 2;
  const int64_t blocks = smaller<int64_t>(max_tiles(product, tiling),
                                          tune("blocks=", device.multiprocessors / cluster * cluster));
  if (tune("show=", 0) != 0)
    std::printf("[s%d/%d r%d n%d c%d b%d]", tile.shape.slices, tile.shape.max_n, tile.slice_rows, tile.n_step,
                static_cast<int>(tiling.multicast), static_cast<int>(blocks)),
        std::fflush(stdout);
  const bool is_dynamic =
      product.next_tile != nullptr &&
      tune("dyn=", tile.shape.consumers > 1 && max_tiles(product, tiling) > 4 * blocks) != 0;
  return {Kernel::Wgmma, multiplied_dtype(product), tiling, blocks, {}, pipeline_of(product, tile, device),
          is_dynamic};
}

// The gather counts vectors in 32 bits.
bool can_load(const Product& product, const Factor& factor) {
  const int64_t tokens = factor.is_gathered() ? product.groups.given.rows / factor.matrix.top_k : 0;
  return factor.aligned && tokens * (factor.matrix.rows.stride / 16) <= INT32_MAX;
}

}  // namespace

bool runs_on_wgmma(const Product& product, const DeviceInfo& device) {
  const DType dtype = product.a.matrix.dtype;
  const bool has_work = product.m > 0 && product.fixed > 0 && product.groups.given.rows > 0;
  const bool can_store =
      product.a.is_quantized() || product.out.dtype == dtype || product.out.dtype == DType::Float32;
  return device.wgmma && has_work && can_store && dtype == product.b.matrix.dtype &&
         dtype != DType::Float32 && can_load(product, product.a) && can_load(product, product.b) &&
         tune("mma=", 0) == 0;
}

ProductPlan plan_product(const Product& product, const DeviceInfo& device) {
  if (runs_on_wgmma(product, device)) return plan_wgmma(product, device);
  return multiplied_dtype(product) == DType::Float32 ? plan_fp32(product, device) : plan_mma(product, device);
}

}  // namespace moesaic::gpu
