// A block's sweeps, over its token's row or over a list, into the state's words.
#pragma once

#include "log_probs/cuda/worker_memory.cuh"

namespace moesaic::cuda {

// Here and below, `source(visit)` calls `visit(logit, key, count)` for this thread's share.
template <bool kWithSpread, class Source>
__device__ __forceinline__ void sum_masses(const Source& source, Tempering tempering, float lowest,
                                           uint64_t* to) {
  MassSums sums{};
  source([&](float logit, uint32_t, uint32_t count) {
    const float exponent = tempering.exponent(logit);
    sums.add(exponent, logit >= lowest ? Math<float>::exp2(exponent) : 0, count, kWithSpread);
  });
  sums.mass = reduce_block(sums.mass, Sum{});
  if (kWithSpread) sums.spread = reduce_block(sums.spread, Sum{});
  if (threadIdx.x != 0) return;
  to[0] = sums.mass;
  to[1] = sums.spread;
}

template <class Source>
__device__ __forceinline__ void fill_bins(const Source& source, const SweepFilter& filter) {
  auto& bins = block_memory<ListlessMemory>().bins;
  BlockSteps::for_each(sizeof(bins) / sizeof(uint4), [&](int i) { reinterpret_cast<uint4*>(bins)[i] = {}; });
  // The keys that have the prefix and are not under the edge form one range.
  const int shift = filter.sweep.shift;
  const uint32_t first = filter.prefix << filter.sweep.bits << shift;
  const uint32_t last = first | ~0U >> (32 - filter.sweep.bits - shift);
  const uint32_t lowest = max(first, token_state().selection.format.key(filter.lowest));
  // The others add 0 somewhere, which costs less than a branch.
  const auto counts = [&](uint32_t key) { return key - lowest <= last - lowest; };
  if (filter.sweep.adds_counts()) {
    source([&](float, uint32_t key, uint32_t count) {
      atomicAdd(&bins[filter.bin(key)][lane_id()], counts(key) ? count : 0);
    });
  } else {
    source([&](float logit, uint32_t key, uint32_t count) {
      const float relative = Math<float>::exp2(filter.tempering.exponent(logit));
      const uint64_t mass = count * to_mass(counts(key) ? relative : 0);
      // Shared memory has no 64-bit add, so the thread that overflows the low half carries.
      const uint32_t before = atomicAdd(&bins[2 * filter.bin(key)][lane_id()], static_cast<uint32_t>(mass));
      atomicAdd(&bins[2 * filter.bin(key) + 1][lane_id()], static_cast<uint32_t>((mass + before) >> 32));
    });
  }
  BlockSteps::for_each(kBinWords, [&](int word) {
    uint64_t sum = 0;
#pragma unroll 8
    for (int i = 0; i < kWarp; ++i)
      sum += bins[2 * word][i ^ word] | uint64_t{bins[2 * word + 1][i ^ word]} << 32;
    token_state().words[word] = sum;
  });
}

template <class Source>
__device__ __forceinline__ void sweep_source(const Source& source, Sweep sweep) {
  TokenState& state = token_state();
  const SweepFilter filter(state.selection, sweep);
  if (sweep.kind == Sweep::Extent) {
    float top = -kInfinity;
    source([&](float logit, uint32_t, uint32_t) { top = MaxKeepingNaN{}(top, logit); });
    top = block_top(top);
    if (threadIdx.x == 0) state.words[kRowTopKey] = state.selection.format.key(top);
  } else if (sweep.is_digit()) {
    fill_bins(source, filter);
  } else if (state.task.with_entropy) {
    sum_masses<true>(source, filter.tempering, filter.lowest, state.words);
  } else {
    sum_masses<false>(source, filter.tempering, filter.lowest, state.words);
  }
}

template <class List>
__device__ __noinline__ void sweep_keys(const List list, Sweep sweep) {
  const KeyFormat format = token_state().selection.format;
  sweep_source(
      [&](const auto& visit) {
        for (int i = threadIdx.x; i < list.size(); i += blockDim.x) {
          const KeyCount entry = list[i];
          if (entry.count != 0) visit(format.value(entry.key), entry.key, entry.count);
        }
      },
      sweep);
}

__device__ __forceinline__ void add_replayed_extent(const ReplayedKeys& replayed) {
  uint32_t top = 0;
  uint32_t verdict = 0;
  for (int i = threadIdx.x; i < replayed.size(); i += blockDim.x) {
    top = max(top, replayed[i].key);
    verdict = max(verdict, uint32_t{replayed.verdict(i, token_state().selection.target)});
  }
  top = reduce_block(top, Max{});
  verdict = reduce_block(verdict, Max{});
  if (threadIdx.x != 0) return;
  token_state().words[kKeptTopKey] = top;
  token_state().words[kKeptVerdict] = verdict;
}

template <class T>
__device__ __forceinline__ auto source_of(const RowStream<T>& row) {
  return
      [row](const auto& visit) { row.for_each([&](float logit, uint32_t key) { visit(logit, key, 1U); }); };
}

template <class T>
__device__ __noinline__ void sweep_row_extent() {
  const RowStream<T> row = token_row<T>();
  const TargetLogit<T> target(row);
  sweep_source(source_of(row), {Sweep::Extent});
  if (threadIdx.x == 0) token_state().words[kTargetKey] = target.key();
}

// Backwards, to start with what the read before left in L2.
template <class T>
__device__ __noinline__ void sweep_row_again(Sweep sweep) {
  __builtin_assume(sweep.kind != Sweep::Extent);
  sweep_source(source_of(token_row<T>().reversed()), sweep);
}

template <class T>
__device__ __noinline__ void sum_unfiltered_row() {
  TokenState& state = token_state();
  const Tempering tempering{state.selection.full_top, state.selection.tempering.rate};
  sum_masses<true>(source_of(token_row<T>()), tempering, -kInfinity, state.words + 2);
}

template <class T>
__device__ __forceinline__ void sweep_logits(Sweep sweep) {
  const Vocabulary& vocabulary = token_state().task.vocabulary;
  if (sweep.kind == Sweep::Extent) {
    sweep_row_extent<T>();
    if (vocabulary.replays) add_replayed_extent({vocabulary, token_state().token});
  } else if (sweep.kind == Sweep::Total && vocabulary.replays) {
    sweep_keys(ReplayedKeys{vocabulary, token_state().token}, sweep);
  } else {
    sweep_row_again<T>(sweep);
  }
  if (sweep.kind == Sweep::Total && vocabulary.full_entropy) sum_unfiltered_row<T>();
}

}  // namespace moesaic::cuda
