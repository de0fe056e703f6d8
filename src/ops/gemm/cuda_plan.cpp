#include "ops/gemm/cuda_plan.h"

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

// The n of a typical group that has rows.
int64_t expected_n(const Product& product) {
  const RowGroups& groups = product.groups.given;
  return product.sums_rows ? product.fixed : ceil_div(groups.rows, smaller(groups.count, groups.rows));
}

// The most tiles that any loads can make.
int64_t max_tiles(const Product& product, const Tiling& tiling) {
  const RowGroups& groups = product.groups.given;
  if (product.sums_rows) return groups.count * tiles_of(product.fixed, tiling.n_step) * tiling.m_tiles;
  const int64_t live = smaller(groups.count, groups.rows);
  return (live + (groups.rows - live) / tiling.n_step) * tiling.m_tiles;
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
  if (tune("fp32=", -1) >= 0) return tune("fp32=", 0) == 0 ? small : tune("fp32=", 0) == 1 ? medium : large;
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

  int m_step() const { return shape.tile_slices() * slice_rows; }
};

WgmmaShape large_shape(const Product& product) {
  return product.b.is_quantized() ? kCooperativeShape : kPingPongShape;
}

// A rough count of the cycles of the busiest block, for a single group. A step of k is bound by the tensor
// cores, by the rate at which one multiprocessor reads L2, or by its barriers.
int64_t estimated_cycles(const Product& product, const WgmmaTile& tile, int multiprocessors) {
  constexpr int kBytesPerCycle = 56;
  constexpr int kMinStepCycles = 150;
  const int64_t rows = product.groups.given.rows;
  const int64_t n_tiles = ceil_div(rows, tile.n_step);
  const int64_t n = ceil_div(round_up(rows, kGranule), n_tiles);
  const int64_t steps = ceil_div(int64_t{product.fixed} * size_of(product.b.matrix.dtype), kStepBytes);
  const int64_t step = larger<int64_t>(larger<int64_t>(2 * n * tile.shape.tile_slices(), kMinStepCycles),
                                       (tile.m_step() + n) * kStepBytes / kBytesPerCycle);
  const int64_t waves = ceil_div(n_tiles * tiles_of(product.m, tile.m_step()), multiprocessors);
  const int64_t store = 8 * n * tile.shape.slices;
  return waves * steps * step + (tile.shape == kPingPongShape ? 1 : waves) * store;
}

// With one group the loads are known, so the tiles can be made to fill whole waves.
WgmmaTile dense_tile(const Product& product, int multiprocessors) {
  const int64_t rows = product.groups.given.rows;
  WgmmaTile best{};
  int64_t least = INT64_MAX;
  const auto consider = [&](WgmmaShape shape, int slice_rows) {
    int64_t n_tiles = ceil_div(rows, shape.max_n);
    for (int attempt = 0; attempt < 8 && n_tiles <= ceil_div(rows, kGranule); ++attempt) {
      const WgmmaTile tile{shape, slice_rows, tiles_of(rows, static_cast<int>(n_tiles))};
      const int64_t cycles = estimated_cycles(product, tile, multiprocessors);
      if (cycles < least) std::tie(best, least) = std::pair(tile, cycles);
      n_tiles += 1 + n_tiles / 64;
    }
  };
  consider(kFewRowsShape, kSliceRows);
  if (product.swiglu.mode == FusedSwiglu::Mode::None) {
    for (int slice_rows = product.a.k_major ? 16 : kSliceRows; slice_rows <= kSliceRows; slice_rows *= 2)
      consider(kNarrowShape, slice_rows);
  }
  consider(large_shape(product), kSliceRows);
  return best;
}

WgmmaTile wgmma_tile(const Product& product, int multiprocessors) {
  const WgmmaShape large = large_shape(product);
  if (product.sums_rows) {
    int n_step = static_cast<int>(smaller<int64_t>(large.max_n, round_up(product.fixed, kSliceRows)));
    const int64_t m_tiles = int64_t{product.group_count()} * tiles_of(product.m, 2 * kSliceRows);
    while (n_step > kSliceRows && m_tiles * tiles_of(product.fixed, n_step - kSliceRows) <= multiprocessors)
      n_step -= kSliceRows;
    return {large, kSliceRows, n_step};
  }
  if (product.group_count() == 1) return dense_tile(product, multiprocessors);
  const int64_t n = expected_n(product);
  if (n > 32) return {large, kSliceRows, large.max_n};
  // Room for twice the usual load. A busier expert takes more tiles, which find its weights in L2.
  return {kFewRowsShape, kSliceRows, n <= 4 ? 16 : n <= 16 ? 32 : 64};
}

// Pairs save reads of L2, but they halve the number of tiles that can be shared out. A gathered operand does
// not come by TMA, and so cannot be multicast.
Multicast multicast_of(const Product& product, const Tiling& tiling, int multiprocessors) {
  const int64_t n = expected_n(product);
  if (n < 128 || max_tiles(product, tiling) < multiprocessors / 2) return Multicast::None;
  const auto pairs_up = [](int64_t tiles) { return tiles % 2 == 0 || tiles > 16; };
  if (!product.b.is_gathered() && pairs_up(tiling.m_tiles)) return Multicast::B;
  return !product.a.is_gathered() && n >= 6 * int64_t{tiling.n_step} ? Multicast::A : Multicast::None;
}

WgmmaPipeline pipeline_of(const Product& product, const WgmmaTile& tile, const DeviceInfo& device) {
  constexpr int kSwizzleBytes = 1024;
  WgmmaPipeline pipeline{tile.shape, tile.slice_rows, static_cast<int>(round_up(tile.n_step, kGranule))};
  pipeline.b_offset = tile.m_step() * kStepBytes;
  pipeline.scales_offset = pipeline.b_offset + pipeline.b_capacity * kStepBytes;
  pipeline.stage_bytes = pipeline.scales_offset + (product.b.is_quantized() ? kSwizzleBytes : 0);
  // wgmma reads all 64 rows of a slice, so the last stage needs room after it.
  const int spare = (kSliceRows - tile.slice_rows) * kStepBytes;
  // With few rows, the next kernel's block fits beside this one, and fetches its weights meanwhile.
  const bool shares = tune("half=", tile.shape.consumers == 1 && expected_n(product) <= 32) != 0;
  const int room = (shares ? device.shared_bytes / 2 - kSwizzleBytes : device.shared_bytes) -
                   static_shared_bytes(tile.shape.consumers) - spare;
  pipeline.stages = smaller(room / pipeline.stage_bytes, tune("stages=", kMaxStages));
  pipeline.shared_bytes = pipeline.stages * pipeline.stage_bytes + spare;
  pipeline.streams_a = tune("stream=", !product.sums_rows && expected_n(product) <= tile.n_step) != 0;
  const RowGroups& groups = product.groups.given;
  pipeline.starts_early = (groups.settled || !(groups.offsets || groups.counts)) && tune("early=", 1) != 0;
  pipeline.flags = tune("flags=", 0);
  return pipeline;
}

ProductPlan plan_wgmma(const Product& product, const DeviceInfo& device) {
  WgmmaTile tile = wgmma_tile(product, device.multiprocessors);
  if (const int shape = tune("shape=", -1); shape >= 0 && !product.sums_rows) {
    const WgmmaShape shapes[] = {kNarrowShape, kFewRowsShape, large_shape(product)};
    tile = {shapes[shape], tune("rows=", 64), shapes[shape].max_n};
  }
  tile.n_step = tune("step=", tile.n_step);
  const int halves = product.swiglu.mode == FusedSwiglu::Mode::Forward ? 2 : 1;
  Tiling tiling{tile.m_step() / halves, tiles_of(product.m / halves, tile.m_step() / halves), tile.n_step,
                product.sums_rows ? kSliceRows : kGranule};
  if (tile.shape.consumers > 1) tiling.multicast = multicast_of(product, tiling, device.multiprocessors);
  if (const int cast = tune("cast=", -1); cast >= 0 && tile.shape.consumers > 1) {
    tiling.multicast = cast == 0                 ? Multicast::None
                       : product.b.is_gathered() ? (cast == 2 ? Multicast::None : Multicast::A)
                       : product.a.is_gathered() ? Multicast::B
                       : cast == 3               ? Multicast::A
                                                 : Multicast::B;
  }
  tiling.band = tune("band=", tiling.band);
  const int cluster = tiling.multicast == Multicast::None ? 1 : 2;
  const int64_t blocks = smaller<int64_t>(round_up(max_tiles(product, tiling), cluster),
                                          tune("blocks=", device.multiprocessors / cluster * cluster));
  if (tune("show=", 0) != 0)
    std::printf("[slices %d n %d rows %d step %d cast %d blocks %d]", tile.shape.slices, tile.shape.max_n,
                tile.slice_rows, tile.n_step, static_cast<int>(tiling.multicast), static_cast<int>(blocks)),
        std::fflush(stdout);
  return {Kernel::Wgmma, multiplied_dtype(product), tiling, blocks, {}, pipeline_of(product, tile, device)};
}

}  // namespace

bool runs_on_wgmma(const Product& product, const DeviceInfo& device) {
  const DType dtype = product.a.matrix.dtype;
  const bool has_work = product.m > 0 && product.fixed > 0 && product.groups.given.rows > 0;
  const bool can_store =
      product.a.is_quantized() || product.out.dtype == dtype || product.out.dtype == DType::Float32;
  return device.wgmma && has_work && can_store && dtype == product.b.matrix.dtype &&
         dtype != DType::Float32 && product.a.aligned && product.b.aligned && tune("mma=", 0) == 0;
}

ProductPlan plan_product(const Product& product, const DeviceInfo& device) {
  if (runs_on_wgmma(product, device)) return plan_wgmma(product, device);
  return multiplied_dtype(product) == DType::Float32 ? plan_fp32(product, device) : plan_mma(product, device);
}

}  // namespace moesaic::gpu
