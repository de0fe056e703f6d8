#include <array>

#include "cpu/parallel.h"
#include "quantize/cpu/activation.h"
#include "quantize/cpu/codes.h"

namespace moesaic {
namespace {

using namespace cpu;

constexpr int kChunk = 1024;  // columns that go through each pass together, in L1; a multiple of every group
constexpr int kLineBytes = 64;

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
void quantize_chunk(const QuantizeTask& task, const Chunk<T> chunk) {
  const Encoding encoding = task.encoding;  // copies, which stores cannot alias
  const ScaleWriter writer = task.scales;
  const int groups = chunk.width / kSize;
  GroupScale scales[kChunk / kSize];
  for (int g = 0; g < groups; ++g)
    scales[g] = encoding.scale_for(largest_magnitude<kSize>(chunk.values + g * kSize));
  uint8_t* codes = task.codes + (chunk.expert * task.live.capacity + chunk.row) * task.width + chunk.column;
  for (int g = 0; g < groups; ++g) {
    for (size_t i = 0; chunk.ahead != nullptr && i < kSize; i += kLineBytes / sizeof(T))
      prefetch(chunk.ahead + g * kSize + i);
    writer.write(chunk.expert, chunk.row, static_cast<int>(chunk.column / kSize) + g, scales[g].scale);
    encode_group<kSize>(encoding, chunk.values + g * kSize, scales[g], codes + g * kSize);
  }
}

template <class T>
void quantize_row(const QuantizeTask& task, int64_t expert, int64_t row) {
  constexpr std::array kByGroupSize = {quantize_chunk<16, T>, quantize_chunk<32, T>, quantize_chunk<64, T>,
                                       quantize_chunk<128, T>, quantize_chunk<256, T>};
  const auto quantize = kByGroupSize[task.group_shift - 4];
  const InputRow<T> input(task, expert * task.live.capacity + row);
  for (int64_t column = 0; column < task.width; column += kChunk) {
    const int width = static_cast<int>(smaller<int64_t>(kChunk, task.width - column));
    if (task.fused) {
      alignas(Words) T activated[kChunk];
      activate(task.activation, input, column, width, activated);
      quantize(task, {expert, row, column, width, activated, nullptr});
    } else {
      quantize(task, {expert, row, column, width, input.x + column, input.next + column});
    }
  }
}

// Returns the gradient of the row's weight.
template <class T>
float swiglu_backward_row(const SwigluTask& task, int64_t row, const T* grad_y, T* grad_x) {
  const T* x = task.x.at<T>(row);
  const float weight = task.activation.weights.number_or(row, 1.F);
  Floats grad_weight{};
  for_each_vector(task.width, [&](int64_t i, int count) {
    const auto grad = swiglu_gradient(task.activation, load(x + i, count), load(x + task.width + i, count),
                                      weight, load(grad_y + i, count));
    store(grad_x + i, grad.gate, count);
    store(grad_x + task.width + i, grad.up, count);
    grad_weight += grad.weight;
  });
  return sum_lanes(grad_weight);
}

template <class T>
void dequantize_row(const DequantizeTask& task, int64_t row, T* x) {
  const auto* codes = task.codes.at<uint8_t>(row);
  for (int64_t i = 0; i < task.width; i += kLanes) {
    const Bits code = widen(__builtin_convertvector(load_lanes<Bytes>(codes + i), Shorts));
    const Floats value =
        task.int8 ? __builtin_convertvector(Ints(code << 24) >> 24, Floats) : decode_e4m3<Floats>(code);
    store(x + i, value * task.scales.read(row, i >> task.group_shift));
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
void QuantizeTask::run<kBackend>(const Context& context) const {
  with_float_type(dtype, [&](auto type) {
    for (int64_t expert = 0; expert < live.experts; ++expert) {
      parallel_for(context, live.count(expert), width,
                   [&](int64_t row, int /*worker*/) { quantize_row<decltype(type)>(*this, expert, row); });
    }
  });
}

template <>
void SwigluTask::run<kBackend>(const Context& context) const {
  fill_rows(context, live, y, dtype, width, [&]<class T>(int64_t row, T* to) {
    activate(activation, InputRow<T>(*this, row), 0, width, to);
  });
}

template <>
void SwigluBackwardTask::run<kBackend>(const Context& context) const {
  if (grad_weights != nullptr) std::memset(grad_weights, 0, forward.live.total() * sizeof(float));
  fill_rows(context, forward.live, grad_x, forward.dtype, 2 * forward.width,
            [&]<class T>(int64_t row, T* to) {
              const float grad_weight = swiglu_backward_row(forward, row, grad_y.at<T>(row), to);
              if (grad_weights != nullptr) grad_weights[row] = grad_weight;
            });
}

template <>
void DequantizeTask::run<kBackend>(const Context& context) const {
  fill_rows(context, live, x, dtype, width, [&](int64_t row, auto* to) { dequantize_row(*this, row, to); });
}

}  // namespace moesaic
