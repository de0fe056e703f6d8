// How log-probs run: the CPU's scratch, the GPU's grid, and the collectives of a sharded vocabulary. The sums
// are integers, so none of these choices shows in the bits.
#pragma once

#include <vector>

#include "cuda/runtime/device.h"
#include "ops/vocab/pass.h"

namespace moesaic {

struct LogProbsProblem;
struct SampleProblem;
struct Vocabulary;

// A CPU worker turns a row into a list of keys and a list of their counts. It takes the logits one by one, or
// counts equal values first, in a histogram of all 16-bit values.
struct CpuListPlan {
  static constexpr int64_t kShortKeys = 1 << 16;

  bool counts_values;
  bool counts_for_sums;  // whether the histogram pays even where no threshold is searched for
  bool narrows_top_p;    // whether a row is long enough to list only the logits near the top-p threshold
  int small_top_k;       // up to which top-k has so few candidates that they are taken one by one
  int64_t capacity;

  bool counts_values_for(int top_k) const { return counts_values && (top_k == 0 || top_k > small_top_k); }
  int64_t words() const { return 2 * capacity + (counts_values ? kShortKeys : 0); }
};

CpuListPlan plan_cpu_lists(const Vocabulary& vocabulary);

// The CUDA forward pass on one rank.
struct LogProbsPlan {
  enum class Kernel : uint8_t {
    Unfiltered,  // holds the row on chip between its two passes
    Histogram,   // counts each bfloat16 value
    General,
  };
  static constexpr int kThreads = 512;
  static constexpr int kMaxCluster = 8;
  static constexpr int kHistogramBins = 16384;
  static constexpr int kRegisterVectors = 8;  // of 16 bytes, that a thread of the unfiltered kernel holds

  Kernel kernel;
  int cluster;  // blocks to a row
  int threads;
  int vectors = 0;        // that a block of the unfiltered kernel holds
  bool few_rows = false;  // whether each of those blocks has a multiprocessor to itself

  int shared_vectors() const { return larger(vectors - kRegisterVectors * threads, 0); }
};

LogProbsPlan plan_log_probs(const LogProbsProblem& problem, const gpu::DeviceInfo& device);

// Its unfiltered kernel has room for equally many vectors in every thread.
LogProbsPlan plan_sample(const SampleProblem& problem, const gpu::DeviceInfo& device);

// The passes over a sharded vocabulary, each followed by a collective, and then Pass::Done. They depend on
// the options alone, so all ranks find the same.
std::vector<Pass> plan_sharded_passes(const LogProbsProblem& problem, bool saves);

}  // namespace moesaic
