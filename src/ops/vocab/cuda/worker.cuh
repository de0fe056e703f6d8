// A block as the Worker of drivers.h. It serves every dtype and magnitude.
// A radix pass over the row for each digit would read it many times. So a candidate filter first lists the
// logits near the thresholds in shared memory, and they are found in that list (list_search.cuh). Radix
// passes go over the whole row only if the list overflows or misses a threshold. All warps have the same
// role; thread 0 does the serial steps.
#pragma once

#include "ops/vocab/cuda/candidate_filter.cuh"
#include "ops/vocab/cuda/passes.cuh"

namespace moesaic::gpu {

// It has no state of its own: see TokenState.
template <class T, int kListCapacity>
class BlockWorker : public BlockSteps {
 public:
  using Memory = WorkerMemory<kListCapacity>;
  DeviceSelection& selection = token_state().selection;
  uint64_t* const words = token_state().words;

  // Inlined into a loop over passes, it would keep registers across the scans, which need them all.
  static __device__ __noinline__ void absorb(Pass pass) {
    TokenState& state = token_state();
    on_leader([&] { state.selection.absorb(state.problem, pass, state.words); });
  }

  static __device__ __forceinline__ void scan_row(Pass pass) { scan_logits<T>(pass); }

  template <class List, class Body>
  static __device__ __forceinline__ void with_list(const List& list, const Body& body) {
    if (list.size() > kMaxCopiedEntries) return body(list);
    KeyCount* entries = block_memory<Memory>().list.copied;
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < list.size(); i += blockDim.x) entries[i] = list[i];
    __syncthreads();
    body(CopiedEntries{list.size()});
  }

  template <class List>
  static __device__ __noinline__ void search_list(List list, const PassPlan plan) {
    BlockWorker worker;
    ListSearch& search = block_memory<Memory>().list.search;
    __syncthreads();
    if (plan.top_k && worker.selection.wants({Pass::TopK})) search.find_top_k(worker.selection, list);
    if (plan.top_p && worker.selection.wants({Pass::TopP})) {
      if constexpr (std::is_same_v<List, CopiedEntries>) list.drop_below(worker.selection);
      search.find_top_p(worker.selection, list);
    }
    run_passes(worker, {Pass::TopP}, plan, [&](Pass) { sum_keys(list); });
  }

  // After a search, the target must be on the threshold or above it.
  static __device__ __noinline__ uint32_t count_ties_before() {
    const TokenState& state = token_state();
    const ColumnRange range = columns_before(state.problem.vocabulary, state.selection.target);
    const float target = state.selection.target_logit;
    uint32_t ties = 0;
    if (state.knows_columns) {
      const uint32_t key = state.selection.format.key(target);
      const Memory& memory = block_memory<Memory>();
      for (int i = threadIdx.x; i < state.listed; i += blockDim.x) {
        const int column = memory.counts_or_columns[i];
        ties += memory.keys[i] == key && column >= range.begin && column < range.end;
      }
    } else {
      RowStream<T>(token_row<T>().row + range.begin, range.end - range.begin)
          .for_each([&](float logit, uint32_t) { ties += logit == target; });
    }
    return reduce_block(ties, Sum{});
  }

  // Everything between Selection::begin and Selection::finish, on one rank. Without kSumsKept, it may
  // leave out min-p and the kept set's sums.
  template <bool kSumsKept = true>
  static __device__ __noinline__ void select() {
    BlockWorker worker;
    const LogProbsProblem& problem = token_state().problem;
    const PassPlan plan{kKeyBits, true, true, kSumsKept && worker.selection.needs_total(problem)};
    const bool filters = worker.selection.top_k > 0 || worker.selection.has_top_p();
    if (!filters) run_row_pass(worker, problem, {Pass::Max});
    run_row_passes_after(filters ? search_candidates(plan) : Pass{Pass::Max}, plan);
  }

  // `select` by a cluster of `parts` blocks, whose first gets the result. The others help it to list the
  // candidates, unless one read does that.
  template <bool kSumsKept = true>
  static __device__ __forceinline__ void select_in_parts(int parts) {
    const DeviceSelection& selection = token_state().selection;
    if (!selection.is_live()) return;
    const bool shares = parts > 1 && (selection.top_k > 0 ? !has_small_k() : selection.has_top_p());
    if (shares) on_leader([&] { token_state().parts = parts; });
    if (block_in_cluster() == 0) return select<kSumsKept>();
    if (shares) list_candidates<true>();
  }

  static __device__ __forceinline__ void list_best(void* best) {
    token_row<T>().prefetch_start();
    const PassPlan plan{kKeyBits, true};
    if (list_candidates<false>() == Listed::KeptSet) {
      search_list(ListedKeys{}, plan);
      write_above_threshold(best, [](const auto& visit) {
        for (int i = threadIdx.x; i < ListedKeys::size(); i += blockDim.x) visit(ListedKeys{}[i]);
      });
    } else {
      run_row_passes_after({Pass::Max}, plan);
      write_above_threshold(best, [](const auto& visit) {
        token_row<T>().template for_each<1>([&](float, uint32_t key) { visit(KeyCount{key, 1}); });
      });
    }
  }

 private:
  // As a constant it needs no register across the scans.
  static constexpr int kKeyBits = 8 * sizeof(T);

  struct ListedKeys {
    static __device__ __forceinline__ int size() { return token_state().listed; }
    __device__ __forceinline__ KeyCount operator[](int i) const {
      const Memory& memory = block_memory<Memory>();
      return {memory.keys[i], token_state().knows_columns ? 1 : memory.counts_or_columns[i]};
    }
  };

  struct CopiedEntries {
    int count;

    __device__ __forceinline__ int size() const { return count; }
    __device__ __forceinline__ KeyCount operator[](int i) const {
      return block_memory<Memory>().list.copied[i];
    }

    // The shards list many times what top-k keeps, and one warp would walk them all in each later step.
    __device__ __forceinline__ void drop_below(const DeviceSelection& selection) {
      const uint32_t lowest = selection.format.key(selection.threshold);
      uint32_t& kept = token_state().written;
      on_leader([&] { kept = 0; });
#pragma unroll 1
      for (int first = 0; first < count; first += blockDim.x) {
        const KeyCount entry = first + threadIdx.x < count ? (*this)[first + threadIdx.x] : KeyCount{};
        __syncthreads();
        if (entry.key >= lowest) block_memory<Memory>().list.copied[atomicAdd(&kept, 1U)] = entry;
      }
      __syncthreads();
      count = kept;
    }
  };

  // `source(visit)` calls `visit(entry)` for this thread's share of the keys.
  template <class Source>
  static __device__ __forceinline__ void write_above_threshold(void* keys, const Source& source) {
    TokenState& state = token_state();
    if (!state.selection.is_live()) return;
    const KeyFormat format = state.selection.format;
    const uint32_t threshold = format.key(state.selection.threshold);
    on_leader([&] { state.written = 0; });
    source([&](KeyCount entry) {
#pragma unroll 1
      for (uint32_t copy = 0; entry.key > threshold && copy < entry.count; ++copy)
        store_key(keys, format, atomicAdd(&state.written, 1U), entry.key);
    });
  }

  // Lists the candidates and does the passes that their list allows. Returns the last of them.
  static __device__ __forceinline__ Pass search_candidates(const PassPlan& plan) {
    BlockWorker worker;
    const LogProbsProblem& problem = token_state().problem;
    const Listed listed = list_candidates<true>();
    run_row_pass(worker, problem, {Pass::RowMass});
    if (listed == Listed::Nothing) return {Pass::Max};
    if (listed == Listed::Thresholds) return search_windows(plan);
    const bool has_total = !problem.vocabulary.full_entropy;
    search_list(ListedKeys{}, {plan.key_bits, true, true, plan.total && has_total});
    return {has_total ? Pass::Total : Pass::TopP};
  }

  // The search in a list of Listed::Thresholds. Returns the last pass that it stands in for.
  static __device__ __forceinline__ Pass search_windows(const PassPlan& plan) {
    TokenState& state = token_state();
    DeviceSelection& selection = state.selection;
    const Windows& windows = state.windows;
    const uint64_t unlisted_mass = windows.mass_above + windows.mass_between;
    if (selection.top_k > 0) {
      on_leader([&] { selection.top_k -= windows.unlisted; });
      search_list(ListedKeys{}, {plan.key_bits, true});
      sum_keys(ListedKeys{});
      on_leader([&] { selection.set_total({state.words[0] + unlisted_mass}, {}); });
    }
    if (selection.has_top_p()) {
      const uint64_t goal = selection.top_p_goal(selection.top_k > 0 ? selection.kept.mass
                                                                     : unlisted_mass + windows.mass_inside);
      if (goal <= windows.mass_above || goal > windows.mass_above + windows.mass_inside) return {Pass::TopK};
      on_leader([&] {
        selection.above = windows.mass_above;
        selection.outside += unlisted_mass;
      });
      search_list(ListedKeys{}, {plan.key_bits, false, true});
    }
    return {selection.min_p > 0 || state.problem.with_entropy ? Pass::TopP : Pass::Total};
  }

  static __device__ __forceinline__ void run_row_passes_after(Pass done, const PassPlan plan) {
    BlockWorker worker;
    run_passes(worker, done, plan, [](Pass pass) { scan_row(pass); });
  }

  static __device__ __forceinline__ bool has_small_k() {
    const int top_k = token_state().selection.top_k;
    return top_k > 0 && top_k <= blockDim.x / 2;
  }

  // Does the Max pass too. A shard's list must hold its whole top k, so it takes no windows.
  template <bool kIsWholeRow>
  static __device__ __forceinline__ Listed list_candidates() {
    using Small = ThreadTopFilter<T, kListCapacity>;
    using Any = HistogramFilter<T, kListCapacity, kIsWholeRow>;
    const DeviceSelection& selection = token_state().selection;
    if (has_small_k() && read_row<Small, &Small::list>() == Listed::KeptSet) return Listed::KeptSet;
    const Listed wanted = selection.is_live() ? read_row<Any, &Any::survey>() : Listed::Nothing;
    if (wanted == Listed::KeptSet) return read_row<Any, &Any::list_top_k>();
    if (kIsWholeRow && wanted == Listed::Thresholds) return read_row<Any, &Any::list_windows>();
    return Listed::Nothing;
  }
  // Each read is a function of its own, so that none holds registers for another.
  template <class Filter, Listed (Filter::*kStep)()>
  static __device__ __noinline__ Listed read_row() {
    Filter filter;
    return (filter.*kStep)();
  }
};

}  // namespace moesaic::gpu
