// A block as the Worker of drivers.h. It serves every dtype and magnitude.
// A radix pass over the row for each digit would read it many times. So a candidate filter first lists the
// logits near the threshold in shared memory, and the threshold is found in that list: by bisection if it is
// short, and otherwise by radix passes. Those go over the whole row only if the list overflows or misses the
// threshold. All warps have the same role; thread 0 does the serial steps.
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

  static __device__ __forceinline__ void scan_row(Pass pass) { scan_logits<T>(pass); }
  template <class List>
  static __device__ __forceinline__ void scan_list(const List& list, Pass pass) {
    scan_keys(list, pass);
  }

  template <class List, class Body>
  static __device__ __forceinline__ void with_list(const List& list, const Body& body) {
    if (list.size() > BisectionList::kCapacity) return body(list);
    KeyCount* entries = block_memory<Memory>().bisection.entries;
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < list.size(); i += blockDim.x) entries[i] = list[i];
    __syncthreads();
    body(ShortEntries{list.size()});
  }

  template <class List>
  static __device__ __noinline__ void search_list(const List list, const PassPlan plan) {
    BlockWorker worker;
    const auto run_passes_after = [&](Pass done) {
      run_passes(worker, token_state().problem, done, plan, [&](Pass pass) { scan_keys(list, pass); });
    };
    if constexpr (std::is_same_v<List, ShortEntries>) {
      if (threadIdx.x < kWarp && worker.selection.is_live())
        block_memory<Memory>().bisection.find_thresholds(worker.selection, list.size(), plan);
      __syncthreads();
      run_passes_after({Pass::TopP});
    } else {
      run_passes_after({Pass::Max});
    }
  }

  // After a search, the target must be on the threshold or above it.
  static __device__ __noinline__ uint32_t count_ties_before() {
    const TokenState& state = token_state();
    const ColumnRange range = columns_before(state.problem.vocabulary, state.selection.target);
    const float target = state.selection.target_logit;
    uint32_t ties = 0;
    if (state.knows_columns) {
      const uint32_t key = state.selection.format.key(target);
      const uint32_t* list = block_memory<Memory>().list;
      for (int i = threadIdx.x; i < state.listed; i += blockDim.x) {
        const int column = list[ThreadTopFilter<T, kListCapacity>::kCapacity + i];
        ties += list[i] == key && column >= range.begin && column < range.end;
      }
    } else {
      RowStream<T>(token_row<T>().row + range.begin, range.end - range.begin)
          .for_each([&](float logit, uint32_t) { ties += logit == target; });
    }
    return reduce_block(ties, Sum{});
  }

  // Everything between Selection::begin and Selection::finish, on one rank.
  static __device__ __noinline__ void select() {
    BlockWorker worker;
    const LogProbsProblem& problem = token_state().problem;
    const PassPlan plan = whole_plan(problem, worker.selection);
    if (worker.selection.top_k == 0 && !worker.selection.has_top_p()) {
      run_row_pass(worker, problem, {Pass::Max});
      return run_row_passes_after({Pass::Max}, plan);
    }
    const bool listed = list_candidates();
    run_row_pass(worker, problem, {Pass::RowMass});
    if (!listed) return run_row_passes_after({Pass::Max}, plan);
    // Under top-k the list holds the whole kept set; under top-p alone, only its threshold.
    if (worker.selection.top_k > 0 && !problem.vocabulary.full_entropy) return search_listed(plan);
    search_listed({plan.key_bits, true, true});
    run_row_passes_after({Pass::TopP}, plan);
  }

  __device__ __forceinline__ void list_best(void* best) const {
    const bool listed = list_candidates();
    const KeyFormat format = selection.format;
    const PassPlan plan{format.bits(), true};
    listed ? search_listed(plan) : run_row_passes_after({Pass::Max}, plan);
    if (!selection.is_live()) return;
    const uint32_t threshold = format.key(selection.threshold);
    on_leader([&] { token_state().written = 0; });
    const auto append = [&](float, uint32_t key) {
      if (key > threshold) store_key(best, format, atomicAdd(&token_state().written, 1U), key);
    };
    if (!listed) return token_row<T>().template for_each<1>(append);
    for (int i = threadIdx.x; i < ListedKeys::size(); i += blockDim.x) append(0, ListedKeys{}[i].key);
  }

 private:
  struct ListedKeys {
    static __device__ __forceinline__ int size() { return token_state().listed; }
    __device__ __forceinline__ KeyCount operator[](int i) const {
      return {block_memory<Memory>().list[i], 1};
    }
  };

  struct ShortEntries {
    int count;

    __device__ __forceinline__ int size() const { return count; }
    __device__ __forceinline__ KeyCount operator[](int i) const {
      return block_memory<Memory>().bisection.entries[i];
    }
  };

  static __device__ __forceinline__ void search_listed(const PassPlan& plan) {
    with_list(ListedKeys{}, [&](const auto& list) { search_list(list, plan); });
  }

  static __device__ __noinline__ void run_row_passes_after(Pass done, const PassPlan plan) {
    BlockWorker worker;
    run_passes(worker, token_state().problem, done, plan, [](Pass pass) { scan_row(pass); });
  }

  // Does the Max pass too. Returns whether the list holds the threshold.
  static __device__ __forceinline__ bool list_candidates() {
    const DeviceSelection& selection = token_state().selection;
    if (selection.top_k > 0 && selection.top_k <= blockDim.x / 2 && list_with<ThreadTopFilter>()) return true;
    return selection.is_live() && list_with<HistogramFilter>();
  }
  template <template <class, int> class CandidateFilter>
  static __device__ __noinline__ bool list_with() {
    return CandidateFilter<T, kListCapacity>().list();
  }
};

}  // namespace moesaic::gpu
