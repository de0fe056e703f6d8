// The gradient of the logits in one read and one write, a block per token, all warps alike. Logits on a split
// threshold are first written as dropped, and their vectors marked in a bitmap in shared memory; the few that
// are kept are found from it afterwards and written again.
#include "cuda/runtime/launch.cuh"
#include "ops/vocab/cuda/row_stream.cuh"
#include "ops/vocab/gradient.h"

namespace moesaic {
namespace {

using namespace gpu;

constexpr int kThreads = 512;

// Bit 0 stands for the columns before the first vector, bit v + 1 for vector v, and the last for those after.
__host__ __device__ constexpr int mark_words(int vectors) { return (vectors + 2 + 31) / 32; }

template <class T>
class RowBackward {
 public:
  __device__ RowBackward(const LogProbsBackwardProblem& problem, int64_t token, const Saved& saved, T* grads)
      : vocabulary_(problem.vocabulary),
        token_(token),
        saved_(saved),
        gradient_(problem, token, saved),
        row_(vocabulary_.logits.at<T>(token), vocabulary_.columns),
        grads_(grads),
        next_saved_(problem.next_saved) {}

  __device__ __forceinline__ void run(uint32_t* marks) {
    const bool split = saved_.ties_kept > 0;
    for (int i = threadIdx.x; split && i < mark_words(row_.vectors); i += blockDim.x) marks[i] = 0;
    __syncthreads();
    gradient_.has_full ? stream<true>(marks) : stream<false>(marks);
    __syncthreads();
    if (split) keep_preferred_ties(marks);
    for (int i = threadIdx.x; i < vocabulary_.kept_count; i += blockDim.x)
      keep_id(vocabulary_.kept_id(token_, i), 0);
    __syncthreads();
    if (threadIdx.x == 0 && saved_.outcome == Outcome::TargetInside)
      keep_id(vocabulary_.targets.index(token_), gradient_.at_target);
  }

 private:
  static constexpr int kWidth = RowStream<T>::kWidth;
  using Vector128 = typename RowStream<T>::Vector128;

  template <bool kHasFull>
  __device__ __forceinline__ void stream(uint32_t* marks) {
    RowGradient gradient = gradient_;
    gradient.has_full = kHasFull;
    const float lowest =
        saved_.ties_kept < 0 ? saved_.threshold : key_value(ordered_key(saved_.threshold) + 1);
    const float marked = saved_.ties_kept > 0 ? saved_.threshold : kNaN;
    const auto mark = [&](int bit) { atomicOr(&marks[bit / 32], 1U << (bit % 32)); };
    const bool aligned = reinterpret_cast<uint64_t>(grads_ + row_.head) % 16 == 0;
    row_.for_each_vector(0, row_.vectors, [&](const Vector128& logits, int index) {
      bool on_threshold = false;
      const Vector128 grads = Vector128::generate([&](int i) {
        on_threshold |= logits[i] == marked;
        return gradient.at(logits[i], logits[i] >= lowest);
      });
      grads.store(grads_ + row_.head + index * kWidth, kWidth, aligned);
      if (on_threshold) mark(index + 1);
    });
    row_.for_each_leftover([&](int column) {
      const float logit = to_float(row_.row[column]);
      grads_[column] = from_float<T>(gradient.at(logit, logit >= lowest));
      if (logit == marked) mark(column < row_.head ? 0 : row_.vectors + 1);
    });
  }

  // Calls `visit(column)` for the logits on the threshold in this thread's run of the bitmap, in rising
  // order.
  template <class Visit>
  __device__ __forceinline__ void for_each_tie(const uint32_t* marks, const Visit& visit) const {
    const int words = mark_words(row_.vectors);
    const int run = (words + blockDim.x - 1) / blockDim.x;
    for (int word = threadIdx.x * run; word < min(words, (threadIdx.x + 1) * run); ++word) {
      for (uint32_t bits = marks[word]; bits != 0; bits &= bits - 1) {
        const int first = row_.head + (word * 32 + __ffs(bits) - 2) * kWidth;
        for (int column = max(first, 0); column < min(first + kWidth, row_.columns); ++column) {
          if (to_float(row_.row[column]) == saved_.threshold) visit(column);
        }
      }
    }
  }

  __device__ __forceinline__ void keep_preferred_ties(const uint32_t* marks) {
    int own = 0;
    for_each_tie(marks, [&](int) { ++own; });
    auto [place, total] = block_exclusive_sum(own);
    if (next_saved_ != nullptr && threadIdx.x == 0)
      next_saved_[token_].ties_kept = max(saved_.ties_kept - total, 0);
    const int first_kept = vocabulary_.prefers_high_ids() ? total - saved_.ties_kept : 0;
    if (place + own <= first_kept || place >= first_kept + saved_.ties_kept) return;
    const T grad = from_float<T>(gradient_.at(saved_.threshold, true));
    for_each_tie(marks, [&](int column) {
      if (place >= first_kept && place < first_kept + saved_.ties_kept) grads_[column] = grad;
      ++place;
    });
  }

  __device__ __forceinline__ void keep_id(int64_t id, float extra) {
    if (!vocabulary_.holds(id)) return;
    const int64_t column = id - vocabulary_.start;
    grads_[column] = from_float<T>(gradient_.at(to_float(row_.row[column]), true) + extra);
  }

  const Vocabulary& vocabulary_;
  int64_t token_;
  Saved saved_;
  RowGradient gradient_;
  RowStream<T> row_;
  T* grads_;
  Saved* next_saved_;
};

template <class T>
__device__ void fill(T* first, int columns, float value) {
  const RowStream<T> row(first, columns);
  const auto loaded = RowStream<T>::Vector128::generate([&](int) { return value; });
  for (int i = threadIdx.x; i < row.vectors; i += blockDim.x) loaded.store(first + row.head + i * row.kWidth);
  row.for_each_leftover([&](int column) { first[column] = from_float<T>(value); });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    backward_kernel(const __grid_constant__ LogProbsBackwardProblem problem) {
  extern __shared__ uint32_t marks[];
  pdl_trigger_and_wait();
  const Vocabulary& vocabulary = problem.vocabulary;
  const Saved saved = problem.saved[blockIdx.x];
  if (problem.next_saved != nullptr && threadIdx.x == 0) problem.next_saved[blockIdx.x] = saved;
  T* grads = static_cast<T*>(problem.grad_logits) + blockIdx.x * vocabulary.width;
  for (int64_t column = vocabulary.columns + threadIdx.x; column < vocabulary.width; column += blockDim.x)
    grads[column] = T{};
  if (saved.outcome <= Outcome::Invalid)
    return fill(grads, vocabulary.columns, saved.outcome == Outcome::Ignored ? 0 : kNaN);
  RowBackward<T>(problem, blockIdx.x, saved, grads).run(marks);
}

}  // namespace

template <>
void LogProbsBackwardProblem::run<Backend::Cuda>(const Context& context) const {
  with_float_type(vocabulary.format.dtype, [&](auto type) {
    using T = decltype(type);
    const int vectors = vocabulary.columns / RowStream<T>::kWidth;
    const int threads = vectors >= 8 * kThreads ? kThreads : kThreads / 4;
    launch(context, backward_kernel<T>, {vocabulary.tokens, threads, mark_words(vectors) * sizeof(uint32_t)},
           *this);
  });
}

}  // namespace moesaic
