// A block as the Worker of drivers.h. It serves every dtype and magnitude.
//
// Sweeping the row once per digit would read it many times. So the logits near the edge are first listed in
// shared memory, and the edge is found in that list. The whole row is swept only if the list overflows or
// misses the edge.
#pragma once

#include "log_probs/cuda/lister.cuh"
#include "log_probs/cuda/sweeps.cuh"

namespace moesaic::cuda {

// It has no state of its own: see TokenState.
template <class T, int kListCapacity>
class BlockWorker : public BlockSteps {
 public:
  using Memory = WorkerMemory<kListCapacity>;
  DeviceSelection& selection = token_state().selection;
  uint64_t* const words = token_state().words;

  static __device__ __forceinline__ void sweep_row(Sweep sweep) { sweep_logits<T>(sweep); }
  template <class List>
  static __device__ __forceinline__ void sweep_list(const List& list, Sweep sweep) {
    sweep_keys(list, sweep);
  }

  template <class List, class Body>
  static __device__ __forceinline__ void with_list(const List& list, const Body& body) {
    if (list.size() > ShortList::kCapacity) return body(list);
    KeyCount* entries = block_memory<Memory>().short_list.entries;
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < list.size(); i += blockDim.x) entries[i] = list[i];
    __syncthreads();
    body(ShortEntries{list.size()});
  }

  template <class List>
  static __device__ __noinline__ void search_list(const List list, const SweepPlan plan) {
    BlockWorker worker;
    const auto sweep_after = [&](Sweep done) {
      run_sweeps(worker, token_state().task, done, plan, [&](Sweep sweep) { sweep_keys(list, sweep); });
    };
    if constexpr (std::is_same_v<List, ShortEntries>) {
      if (threadIdx.x < kWarp && worker.selection.is_live())
        block_memory<Memory>().short_list.find_edges(worker.selection, list.size(), plan);
      __syncthreads();
      sweep_after({Sweep::TopP});
    } else {
      sweep_after({Sweep::Extent});
    }
  }

  // After a search, the target must be on the edge or above it.
  static __device__ __noinline__ uint32_t count_ties_before() {
    const TokenState& state = token_state();
    const ColumnRange range = columns_before(state.task.vocabulary, state.selection.target);
    const float target = state.selection.target_logit;
    uint32_t ties = 0;
    if (state.knows_columns) {
      const uint32_t key = state.selection.format.key(target);
      const uint32_t* list = block_memory<Memory>().list;
      for (int i = threadIdx.x; i < state.listed; i += blockDim.x) {
        const int column = list[PeakLister<T, kListCapacity>::kCapacity + i];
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
    const LogProbsTask& task = token_state().task;
    const SweepPlan plan = whole_plan(task, worker.selection);
    if (worker.selection.top_k == 0 && !worker.selection.has_top_p()) {
      sweep_extent(worker, task);
      return sweep_row_after({Sweep::Extent}, plan);
    }
    if (!list_near_edge()) return sweep_row_after({Sweep::Extent}, plan);
    // Under top-k the list holds the whole kept set; under top-p alone, only its edge.
    if (worker.selection.top_k > 0 && !task.vocabulary.full_entropy) return search_listed(plan);
    search_listed({plan.key_bits, true, true});
    sweep_row_after({Sweep::TopP}, plan);
  }

  __device__ __forceinline__ void list_best(void* best) const {
    const bool listed = list_near_edge();
    const KeyFormat format = selection.format;
    const SweepPlan plan{format.bits(), true};
    listed ? search_listed(plan) : sweep_row_after({Sweep::Extent}, plan);
    if (!selection.is_live()) return;
    const uint32_t edge = format.key(selection.edge);
    lead([&] { token_state().written = 0; });
    const auto append = [&](float, uint32_t key) {
      if (key > edge) store_key(best, format, atomicAdd(&token_state().written, 1U), key);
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
      return block_memory<Memory>().short_list.entries[i];
    }
  };

  static __device__ __forceinline__ void search_listed(const SweepPlan& plan) {
    with_list(ListedKeys{}, [&](const auto& list) { search_list(list, plan); });
  }

  static __device__ __noinline__ void sweep_row_after(Sweep done, const SweepPlan plan) {
    BlockWorker worker;
    run_sweeps(worker, token_state().task, done, plan, [](Sweep sweep) { sweep_row(sweep); });
  }

  // Does the Extent sweep too. Returns whether the list holds the edge.
  static __device__ __forceinline__ bool list_near_edge() {
    const DeviceSelection& selection = token_state().selection;
    if (selection.top_k > 0 && selection.top_k <= blockDim.x / 2 && list_with<PeakLister>()) return true;
    return selection.is_live() && list_with<HistogramLister>();
  }
  template <template <class, int> class Lister>
  static __device__ __noinline__ bool list_with() {
    return Lister<T, kListCapacity>().list();
  }
};

}  // namespace moesaic::cuda
