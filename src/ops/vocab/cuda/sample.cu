// Sampling, a block or cluster per token (ops/vocab/draw.h). The thresholds are found as in forward.cu. One
// more read of the row then sums the kept masses and finds the drawn token (kept_set.cuh). A call with no
// filter has a kernel of its own (sample_unfiltered.cu).
//
// All warps have the same role, until the first one searches and writes the results. Dynamic shared memory is
// that of forward.cu, and static shared memory holds the KeptSetMemory and the DrawState.
#include "cuda/runtime/launch.cuh"
#include "ops/vocab/cuda/kept_set.cuh"
#include "ops/vocab/cuda/one_rank.cuh"
#include "ops/vocab/cuda/unfiltered.h"
#include "ops/vocab/draw.h"

namespace moesaic {
namespace {

using namespace gpu;

constexpr int kThreads = LogProbsPlan::kThreads;

// Each step asks for it anew, so that nothing is kept across the general search, which needs all registers.
__device__ __forceinline__ int64_t own_token() { return cluster_index(); }

template <class T>
__device__ __forceinline__ RowStream<T> row_of(const SampleProblem& problem) {
  return {problem.filter.vocabulary.logits.at<T>(own_token()), problem.filter.vocabulary.columns};
}

struct DrawState {
  double uniform;
  bool lost_counts;  // whether the general search has written over the histogram
};

__device__ __forceinline__ DrawState& draw_state() {
  __shared__ DrawState state;
  return state;
}

// One thread calls it.
__device__ __forceinline__ void begin_token(const SampleProblem& problem) {
  const int64_t token = own_token();
  const double uniform = uniform_of(problem, token);
  begin_draw(token_state().selection, problem, token);
  if (!is_uniform(uniform)) token_state().selection.status = Status::BadRow;
  draw_state() = {uniform, false};
}

// Tokens whose probability underflows are never drawn, but a list must have the right ones. Top-p keeps none.
__device__ __forceinline__ bool lists_underflows(const SampleProblem& problem) {
  return problem.max_kept > 0 && !token_state().selection.has_top_p();
}

// Not inlined, so that the code of the calls that list nothing stays together.
template <class T>
__device__ __noinline__ void list_set(bool prefers_high_ids, int32_t* ids) {
  KeptSet<T>(token_state().selection, prefers_high_ids).list(ids);
}

// Draws from the tallied set and writes the results, unless the set is larger than `max_kept`.
template <class T>
__device__ __forceinline__ bool try_draw(const SampleProblem& problem) {
  if (problem.max_kept == 0 && threadIdx.x >= kWarp) return true;
  const DeviceSelection& selection = token_state().selection;
  const bool prefers_high_ids = problem.filter.vocabulary.prefers_high_ids();
  const KeptSet<T> set(selection, prefers_high_ids);
  const bool live = selection.is_live();
  const int size = live ? set.size() : 0;
  if (problem.max_kept > 0 && size > problem.max_kept) return false;
  if (threadIdx.x < kWarp) {
    typename KeptSet<T>::Drawn drawn{};
    if (live) drawn = set.draw(point_of(draw_state().uniform, problem.uniform.dtype, set.mass()));
    DeviceSelection finished = selection;
    finished.kept.mass = set.mass();
    if (threadIdx.x == 0) finish_draw(finished, problem, own_token(), drawn.column, drawn.logit);
  }
  if (problem.kept == nullptr) return true;
  int32_t* ids = problem.kept + own_token() * problem.max_kept;
  for (int i = size + threadIdx.x; i < problem.max_kept; i += blockDim.x) ids[i] = -1;
  if (live) list_set<T>(prefers_high_ids, ids);
  return true;
}

// The general search, for the token's filters or for the cut of their set.
template <class T>
__device__ __forceinline__ void search_row(const SampleProblem& problem, bool cuts, int parts = 1) {
  OneRankWorker<T> worker;
  start_token(problem.filter, own_token());
  worker.on_leader([&] {
    cuts ? begin_cut(worker.selection, problem) : begin_token(problem);
    draw_state().lost_counts = true;
    token_state().needs_underflows = lists_underflows(problem);
  });
  worker.template select_in_parts<false>(parts);
  if (block_in_cluster() == 0) worker.on_leader([&] { worker.selection.apply_min_p(); });
}

// The search in the counts, for a selection that the last thread has begun. Returns whether it settled.
template <int kBlockThreads>
__device__ __forceinline__ bool search_counts(const SampleProblem& problem) {
  DeviceSelection& selection = token_state().selection;
  ValueHistogram<kBlockThreads> histogram(problem.filter, selection, block_memory<HistogramMemory>());
  if (threadIdx.x == kBlockThreads - 1 && selection.is_live()) selection.set_max(histogram.top(), -kInfinity);
  histogram.find_occupied_groups();
  __syncthreads();
  return !selection.is_live() || histogram.find_thresholds(token_state().words, lists_underflows(problem));
}

// Everything after the thresholds. The first of the `parts` blocks makes a cut alone, after `search_cut()`.
template <class T, class SearchCut>
__device__ __forceinline__ void draw(const SampleProblem& problem, int parts, const SearchCut& search_cut) {
  const DeviceSelection& selection = token_state().selection;
  if (parts == 1 && problem.max_kept == 0 && selection.is_live() && !selection.needs_total(problem.filter)) {
    SegmentTallier<T>(1).run_past(selection,
                                  point_of(draw_state().uniform, problem.uniform.dtype, selection.kept.mass));
  } else {
    SegmentTallier<T>(parts).run(selection);
  }
  if (block_in_cluster() != 0 || try_draw<T>(problem)) return;
  search_cut();
  SegmentTallier<T>(1).run(selection);
  try_draw<T>(problem);
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1)
    sample_general_kernel(const __grid_constant__ SampleProblem problem) {
  if (threadIdx.x == 0) SegmentTallier<T>(blocks_in_cluster()).prepare(row_of<T>(problem));
  if (blocks_in_cluster() > 1) cluster_arrive_relaxed();
  pdl_trigger_and_wait();
  if (blocks_in_cluster() > 1) cluster_wait();
  search_row<T>(problem, false, blocks_in_cluster());
  draw<T>(problem, blocks_in_cluster(), [&] { search_row<T>(problem, true); });
}

template <int kBlockThreads>
__global__ void __launch_bounds__(kBlockThreads, kMaxThreads / kBlockThreads)
    sample_histogram_kernel(const __grid_constant__ SampleProblem problem, int parts) {
  DeviceSelection& selection = token_state().selection;
  const int part = block_in_cluster();
  const RowStream<BFloat16> row = row_of<BFloat16>(problem);
  ValueHistogram<kBlockThreads> histogram(problem.filter, selection, block_memory<HistogramMemory>());
  histogram.clear();
  if (threadIdx.x == 0) SegmentTallier<BFloat16>(parts).prepare(row);
  if (parts > 1) cluster_arrive();
  if (threadIdx.x == 0) prefetch_to_l2(problem.uniform.rows.at(own_token()));
  pdl_trigger_and_wait();

  if (parts == 1) row.prefetch_start();
  __syncthreads();
  const float own_top = histogram.count(row, part, parts);
  // The last thread has the fewest vectors, and the first block waits for the others' counts anyway.
  if (part == 0 && threadIdx.x == kBlockThreads - 1) begin_token(problem);
  histogram.merge(own_top, part, parts);
  if (part == 0 && !search_counts<kBlockThreads>(problem)) search_row<BFloat16>(problem, false);
  draw<BFloat16>(problem, parts, [&] {
    BlockSteps::on_leader([&] { begin_cut(selection, problem); });
    if (draw_state().lost_counts || !search_counts<kBlockThreads>(problem))
      search_row<BFloat16>(problem, true);
  });
}

}  // namespace

template <>
void SampleProblem::run<Backend::Cuda>(const Context& context) const {
  const Vocabulary& vocabulary = filter.vocabulary;
  const LogProbsPlan plan = plan_sample(*this, device_info(context));
  if (plan.kernel == LogProbsPlan::Kernel::Unfiltered) return launch_unfiltered(context, *this, plan);
  const Launch shape = one_rank_launch(vocabulary, plan);
  if (plan.kernel == LogProbsPlan::Kernel::Histogram) {
    const bool alone = plan.threads == kMaxThreads;
    return launch(context, alone ? sample_histogram_kernel<kMaxThreads> : sample_histogram_kernel<kThreads>,
                  shape, *this, plan.cluster);
  }
  launch(
      context,
      vocabulary.format.dtype == DType::Float32 ? sample_general_kernel<float> : sample_general_kernel<Half>,
      shape, *this);
}

}  // namespace moesaic
