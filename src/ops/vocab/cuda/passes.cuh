// A block's passes, over its token's row or over a list, into the state's words.
#pragma once

#include "ops/vocab/cuda/worker_memory.cuh"

namespace moesaic::gpu {

// Here and below, `source(visit)` calls `visit(logit, count)` for this thread's share.
template <bool kWithSpread, class Source>
__device__ __forceinline__ void sum_masses(const Source& source, Tempering tempering, float lowest,
                                           uint64_t* to) {
  MassSums sums{};
  source([&](float logit, uint32_t count) {
    const float exponent = tempering.exponent(logit);
    sums.add(exponent, logit >= lowest ? Math<float>::exp2(exponent) : 0, count, kWithSpread);
  });
  sums.mass = reduce_block(sums.mass, Sum{});
  if (kWithSpread) sums.entropy_sum = reduce_block(sums.entropy_sum, Sum{});
  if (threadIdx.x != 0) return;
  to[0] = sums.mass;
  to[1] = sums.entropy_sum;
}

template <class T>
__device__ __forceinline__ void fill_bins(const RowStream<T>& row, const PassFilter& filter) {
  auto& bins = block_memory<ListlessMemory>().bins;
  BlockSteps::for_each(sizeof(bins) / sizeof(uint4), [&](int i) { reinterpret_cast<uint4*>(bins)[i] = {}; });
  // The keys that have the prefix and are not under the threshold form one range.
  const int shift = filter.pass.shift;
  const uint32_t first = filter.prefix << filter.pass.bits << shift;
  const uint32_t last = first | ~0U >> (32 - filter.pass.bits - shift);
  const uint32_t lowest = max(first, token_state().selection.format.key(filter.lowest));
  // Keys outside it add 0 to some bin, which costs less than a branch.
  const auto counts = [&](uint32_t key) { return key - lowest <= last - lowest; };
  if (filter.pass.adds_counts()) {
    row.for_each(
        [&](float, uint32_t key) { atomicAdd(&bins[filter.bin(key)][lane_id()], counts(key) ? 1U : 0U); });
  } else {
    row.for_each([&](float logit, uint32_t key) {
      const float relative = filter.tempering.relative(logit);
      const uint64_t mass = to_mass(counts(key) ? relative : 0);
      add_to_halves(bins[2 * filter.bin(key)][lane_id()], bins[2 * filter.bin(key) + 1][lane_id()], mass);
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
__device__ __forceinline__ void sum_kept(const Source& source, const PassFilter& filter) {
  TokenState& state = token_state();
  if (state.problem.with_entropy) {
    sum_masses<true>(source, filter.tempering, filter.lowest, state.words);
  } else {
    sum_masses<false>(source, filter.tempering, filter.lowest, state.words);
  }
}

// The Total pass over a list.
template <class List>
__device__ __noinline__ void sum_keys(const List list) {
  const KeyFormat format = token_state().selection.format;
  sum_kept(
      [&](const auto& visit) {
        for_each_entry(list, [&](KeyCount entry) { visit(format.value(entry.key), entry.count); });
      },
      PassFilter(token_state().selection, {Pass::Total}));
}

// Whether this thread saw an id of this shard for the second time. The columns are marked in a bitmap, as
// many at a time as it holds.
__device__ __forceinline__ bool finds_repeated_id(const ReplayedKeys& replayed) {
  auto& bitmap = block_memory<ListlessMemory>().coarse;
  constexpr int kBits = 8 * sizeof(bitmap);
  const Vocabulary& vocabulary = replayed.vocabulary;
  bool repeated = false;
  for (int first = 0; first < vocabulary.columns; first += kBits) {
    BlockSteps::for_each(sizeof(bitmap) / sizeof(uint4),
                         [&](int i) { reinterpret_cast<uint4*>(bitmap)[i] = {}; });
    for (int i = threadIdx.x; i < replayed.size(); i += blockDim.x) {
      const int64_t id = vocabulary.kept_id(replayed.token, i);
      const auto bit = static_cast<uint32_t>(id - vocabulary.start - first);
      if (vocabulary.holds(id) && bit < kBits)
        repeated |= (atomicOr(&bitmap[bit / 32], 1U << bit % 32) >> bit % 32 & 1) != 0;
    }
  }
  return repeated;
}

// The words that a replayed set adds to the Max pass.
__device__ __noinline__ inline void scan_replayed_ids() {
  TokenState& state = token_state();
  const ReplayedKeys replayed{state.problem.vocabulary, state.token};
  uint32_t top = 0;
  uint32_t verdict = finds_repeated_id(replayed) ? kBadKeptId : kTargetNotKept;
  uint32_t checksum = 0;
  for (int i = threadIdx.x; i < replayed.size(); i += blockDim.x) {
    top = max(top, replayed[i].key);
    verdict = max(verdict, uint32_t{replayed.verdict(i, state.selection.target)});
    checksum += replayed.checksum(i);
  }
  top = reduce_block(top, Max{});
  verdict = reduce_block(verdict, Max{});
  checksum = reduce_block(checksum, Sum{});
  if (threadIdx.x != 0) return;
  state.words[kKeptTopKey] = top;
  state.words[kKeptVerdict] = verdict;
  state.words[kKeptChecksum] = checksum;
}

template <class T>
__device__ __forceinline__ auto source_of(const RowStream<T>& row) {
  return [row](const auto& visit) { row.for_each([&](float logit, uint32_t) { visit(logit, 1U); }); };
}

template <class T>
__device__ __noinline__ void scan_row_max() {
  const RowStream<T> row = token_row<T>();
  const TargetLogit<T> target(row);
  float top = -kInfinity;
  row.for_each([&](float logit, uint32_t) { top = MaxKeepingNaN{}(top, logit); });
  top = block_top(top);
  if (threadIdx.x != 0) return;
  TokenState& state = token_state();
  state.words[kRowTopKey] = state.selection.format.key(top);
  state.words[kTargetKey] = target.key();
}

// Backwards, to start with what the read before left in L2.
template <class T>
__device__ __noinline__ void rescan_row(Pass pass) {
  const RowStream<T> row = token_row<T>().reversed();
  const PassFilter filter(token_state().selection, pass);
  if (pass.is_digit()) {
    fill_bins(row, filter);
  } else {
    sum_kept(source_of(row), filter);
  }
}

template <class T>
__device__ __noinline__ void sum_unfiltered_row() {
  TokenState& state = token_state();
  const Tempering tempering{state.selection.full_top, state.selection.tempering.rate};
  sum_masses<true>(source_of(token_row<T>()), tempering, -kInfinity, state.words + 2);
}

template <class T>
__device__ __forceinline__ void scan_logits(Pass pass) {
  const Vocabulary& vocabulary = token_state().problem.vocabulary;
  if (pass.kind == Pass::Max) {
    scan_row_max<T>();
    if (vocabulary.replays) scan_replayed_ids();
  } else if (pass.kind == Pass::Total && vocabulary.replays) {
    sum_keys(ReplayedKeys{vocabulary, token_state().token});
  } else {
    rescan_row<T>(pass);
  }
  if (pass.kind == Pass::Total && vocabulary.full_entropy) sum_unfiltered_row<T>();
}

}  // namespace moesaic::gpu
