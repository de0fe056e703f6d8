#include <array>

#include "cpu/parallel.h"
#include "ops/quantize/problem.h"
#include "shared/cpu/codes.h"
#include "shared/cpu/swiglu.h"

namespace moesaic {
namespace {

using namespace cpu;

constexpr int kChunk = 1024;  // columns that go through each pass together, in L1; a multiple of every group

template <class T, class Problem>
InputRow<T> input_row(const Problem& problem, int64_t row) {
  return {problem.x.template at<T>(row), problem.x.template at<T>(smaller(row + 1, problem.live.total() - 1)),
          problem.width, with_plain_nan(problem.activation.weights.number_or(row, 1.F))};
}

template <class T>
struct Chunk {
  int64_t expert;
  int64_t row;  // within the expert
  int64_t column;
  int width;
  const T* values;
  const T* ahead;  // as many values to prefetch, or null
};

// All scales come first, so that no group waits for its division.
template <int kSize, class T>
void quantize_chunk(const QuantizeProblem& problem, const Chunk<T> chunk) {
  const Encoding encoding = problem.encoding;  // copies, which stores cannot alias
  const ScaleWriter writer = problem.scales;
  const GroupScales<kSize, kChunk> scales(encoding, chunk.values, chunk.width);
  uint8_t* codes =
      problem.codes + (chunk.expert * problem.live.capacity + chunk.row) * problem.width + chunk.column;
  for_each_vector<larger(kSize, kPairLanes)>(chunk.width, [&](int64_t first, int count) {
    for (int i = 0; chunk.ahead != nullptr && i < count; i += kLineBytes / sizeof(T))
      prefetch(chunk.ahead + first + i);
    encode(encoding, chunk.values + first, count, scales.template multipliers<T>(first), codes + first);
    for (int i = 0; i < count / kSize; ++i) {
      const int64_t g = first / kSize + i;
      writer.write(chunk.expert, chunk.row, static_cast<int>(chunk.column / kSize + g), scales[g].scale);
      if (!scales[g].is_finite()) std::memset(codes + g * kSize, 0, kSize);
    }
  });
}

template <class T>
void quantize_row(const QuantizeProblem& problem, int64_t expert, int64_t row) {
  constexpr std::array kByGroupSize = {quantize_chunk<16, T>, quantize_chunk<32, T>, quantize_chunk<64, T>,
                                       quantize_chunk<128, T>, quantize_chunk<256, T>};
  const auto quantize = kByGroupSize[problem.group_shift - 4];
  const InputRow<T> input = input_row<T>(problem, expert * problem.live.capacity + row);
  for (int64_t column = 0; column < problem.width; column += kChunk) {
    const int width = static_cast<int>(smaller<int64_t>(kChunk, problem.width - column));
    if (problem.fused) {
      alignas(Words) T activated[kChunk];
      activate(problem.activation, input, column, width, activated);
      quantize(problem, {expert, row, column, width, activated, nullptr});
    } else {
      quantize(problem, {expert, row, column, width, input.x + column, input.next + column});
    }
  }
}

// Returns the gradient of the row's weight.
template <class T>
float swiglu_backward_row(const SwigluProblem& problem, int64_t row, const T* grad_y, T* grad_x) {
  const T* x = problem.x.at<T>(row);
  const float weight = problem.activation.weights.number_or(row, 1.F);
  Floats grad_weight{};
  for_each_vector(problem.width, [&](int64_t i, int count) {
    const auto grad = swiglu_gradient(problem.activation, load(x + i, count),
                                      load(x + problem.width + i, count), weight, load(grad_y + i, count));
    store(grad_x + i, grad.gate, count);
    store(grad_x + problem.width + i, grad.up, count);
    grad_weight += grad.weight;
  });
  return sum_lanes(grad_weight);
}

template <class T>
void dequantize_row(const DequantizeProblem& problem, int64_t row, T* x) {
  const auto* codes = problem.codes.at<uint8_t>(row);
  for (int64_t i = 0; i < problem.width; i += kLanes) {
    const Bits code = widen(__builtin_convertvector(load_lanes<Bytes>(codes + i), Shorts));
    const Floats value =
        problem.int8 ? __builtin_convertvector(Ints(code << 24) >> 24, Floats) : decode_e4m3<Floats>(code);
    store(x + i, value * problem.scales.read(row, i >> problem.group_shift));
  }
}

// Calls `body(row, output row)` for the live rows, and zeroes the output's dead ones.
template <class Body>
void fill_rows(const Context& context, const LiveRows& live, void* output, DType dtype, int64_t width,
               const Body& body) {
  with_float_type(dtype, [&](auto type) {
    parallel_for(context, live.total(), width, [&](int64_t row, int /*worker*/) {
      auto* to = static_cast<decltype(type)*>(output) + row * width;
      if (live.is_live(row)) return body(row, to);
      if (width > 0) std::memset(to, 0, width * sizeof(type));
    });
  });
}

}  // namespace

template <>
void QuantizeProblem::run<kBackend>(const Context& context) const {
  for (int64_t column = 0; column < scales.padded_columns; ++column) scales.zero_padding(column);
  with_float_type(dtype, [&](auto type) {
    for (int64_t expert = 0; expert < live.experts; ++expert) {
      parallel_for(context, live.count(expert), width,
                   [&](int64_t row, int /*worker*/) { quantize_row<decltype(type)>(*this, expert, row); });
    }
  });
}

template <>
void SwigluProblem::run<kBackend>(const Context& context) const {
  fill_rows(context, live, y, dtype, width, [&]<class T>(int64_t row, T* to) {
    activate(activation, input_row<T>(*this, row), 0, width, to);
  });
}

template <>
void SwigluBackwardProblem::run<kBackend>(const Context& context) const {
  if (grad_weights != nullptr) std::memset(grad_weights, 0, forward.live.total() * sizeof(float));
  fill_rows(context, forward.live, grad_x, forward.dtype, 2 * forward.width,
            [&]<class T>(int64_t row, T* to) {
              const float grad_weight = swiglu_backward_row(forward, row, grad_y.at<T>(row), to);
              if (grad_weights != nullptr) grad_weights[row] = grad_weight;
            });
}

template <>
void DequantizeProblem::run<kBackend>(const Context& context) const {
  fill_rows(context, live, x, dtype, width, [&](int64_t row, auto* to) { dequantize_row(*this, row, to); });
}

}  // namespace moesaic
