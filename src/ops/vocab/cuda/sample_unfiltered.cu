// Sampling with no filter, in one read of the logits (resident_row.cuh) and a second of one warp's share.
//
// The warps and their shared memory are as in unfiltered.cu, but each warp holds a run of consecutive
// vectors. So the sums that they send tell the first warp which run has the drawn token.
#include "ops/vocab/cuda/resident_row.cuh"
#include "ops/vocab/cuda/unfiltered.h"
#include "ops/vocab/draw.h"

namespace moesaic {
namespace {

using namespace gpu;

// A warp's search for the item at which a running sum of masses first exceeds a point.
struct MassSearch {
  uint64_t point;  // less the masses that the search has passed

  // Among the items [first, end). If they fall short, all are passed and it returns `end`.
  template <class MassOf>
  __device__ __forceinline__ int find(int first, int end, const MassOf& mass_of) {
#pragma unroll 1
    while (first < end) {
      const int run = (end - first + kWarp - 1) / kWarp;
      const int own_first = first + run * lane_id();
      uint64_t own = 0;
#pragma unroll 4
      for (int i = own_first; i < min(own_first + run, end); ++i) own += mass_of(i);
      const uint64_t through = warp_inclusive_sum(own);
      const int lane = first_lane_past(through, point);
      if (lane > 0) point -= __shfl_sync(kAllLanes, through, lane - 1);
      first = min(first + run * lane, end);
      end = run == 1 ? first : min(first + run, end);
    }
    return first;
  }
};

// `totals` has the masses of the row's runs of `share` vectors.
template <class T>
__device__ __forceinline__ int drawn_column(const RowStream<T>& row, Tempering tempering,
                                            const WarpGather<1>& totals, int share, uint64_t point) {
  const auto column_mass = [&](int column) { return to_mass(tempering.relative(to_float(row.row[column]))); };
  const auto vector_mass = [&](int vector) {
    const auto loaded = row.vector(vector);
    MassAccumulator mass;
#pragma unroll
    for (int i = 0; i < row.kWidth; ++i) mass.add(tempering.relative(loaded[i]));
    return mass.total();
  };
  MassSearch search{point};
  if (const int column = search.find(0, row.head, column_mass); column < row.head) return column;
  // A point past all vectors falls through to the columns after them.
  const int runs = (row.vectors + share - 1) / share;
  const int first =
      min(share * search.find(0, runs, [&](int run) { return totals.word_of(run, 0); }), row.vectors);
  const int column = row.head + row.kWidth * search.find(first, min(first + share, row.vectors), vector_mass);
  return search.find(column, min(column + row.kWidth, row.columns), column_mass);
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    sample_unfiltered_kernel(const __grid_constant__ SampleProblem problem, const RowSplit split,
                             int warp_share) {
  __shared__ WarpGather<1> tops;
  __shared__ WarpGather<1> totals;
  const Vocabulary& vocabulary = problem.filter.vocabulary;
  const int parts = split.parts;
  const int64_t token = cluster_index();
  const int part = block_in_cluster();
  const int warp = totals.warps(part) + HeldByWarp::group();
  const RowStream<T> row(vocabulary.logits.at<T>(token), vocabulary.columns);
  // Only the first block needs `totals`. But ptxas replaces a shorter branch by a warp-wide instruction,
  // which racecheck takes for a write by every lane.
  if (parts > 1 && threadIdx.x == 0) {
    tops.prepare(parts);
    totals.prepare(parts);
  }
  if (parts > 1) cluster_arrive_relaxed();
  const bool prefetches = threadIdx.x == blockDim.x - 1;
  if (prefetches && split.few_rows) prefetch_part<T>(vocabulary, token, part, split.share);
  pdl_trigger_and_wait();

  const ResidentLogits<T, HeldByWarp> logits(row, warp, warp_share);
  const double uniform = warp == 0 ? uniform_of(problem, token) : 0;
  if (const int64_t later = token + split.rows_ahead;
      prefetches && later > token && later < vocabulary.tokens)
    prefetch_part<T>(vocabulary, later, part, split.share);
  if (parts > 1) cluster_wait();

  const Tempering tempering{cluster_top(tops, logits.largest(), part, parts), split.rate};
  const uint64_t leftover_mass = to_mass(tempering.relative(logits.leftover()));
  totals.send({warp_sum(logits.template sums<false>(tempering).mass - leftover_mass)}, part, parts, 1);
  if (warp != 0) return;

  Selection<Math<float>> selection;
  selection.begin(problem.filter, 0, {.temperature = problem.filter.temperature.scalar});
  selection.set_max(tempering.top, -kInfinity);
  if (!is_uniform(uniform)) selection.status = Status::BadRow;
  const uint64_t mass = warp_sum(totals.receive(0, parts, Sum{}) + leftover_mass);
  selection.set_total({mass}, {});
  const int column = selection.is_live() ? drawn_column(row, tempering, totals, warp_share,
                                                        point_of(uniform, problem.uniform.dtype, mass))
                                         : 0;
  if (threadIdx.x == 0) finish_draw(selection, problem, token, column, to_float(row.row[column]));
}

}  // namespace

void launch_unfiltered(const Context& context, const SampleProblem& problem, const LogProbsPlan& plan) {
  const Vocabulary& vocabulary = problem.filter.vocabulary;
  const RowSplit split = split_of(problem.filter, plan, device_info(context));
  with_float_type(vocabulary.format.dtype, [&](auto type) {
    launch(context, sample_unfiltered_kernel<decltype(type)>,
           resident_launch(context, vocabulary, plan, split), problem, split,
           plan.vectors / (plan.threads / kWarp));
  });
}

}  // namespace moesaic
