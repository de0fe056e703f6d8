#include "cpu/parallel.h"
#include "quantize/tasks.h"

namespace moesaic {
namespace {

using namespace cpu;

constexpr int kLargestGroup = 256;

template <class T>
MOESAIC_SHARED Floats activate(const Activation& activation, const T* gate_at, int64_t width, float weight,
                               int count = kLanes) {
  Floats gate = load(gate_at, count);
  Floats up = load(gate_at + width, count);
  if (activation.is_limited()) {
    gate = activation.capped_gate(gate);
    up = activation.capped_up(up);
  }
  const Floats product = rounded<T>(rounded<T>(silu(gate)) * up);
  return activation.weights ? rounded<T>(product * weight) : product;
}

MOESAIC_SHARED Bits encode(const Encoding& encoding, Floats scaled) {
  if (!encoding.int8) return encode_e4m3(scaled);
  constexpr float kRounder = 0x1.8p23F;  // adding it rounds to an integer, ties to even
  scaled = clamped(scaled, splat(-127), splat(127));
  return Bits(__builtin_convertvector(encoding.toward_zero ? scaled : (scaled + kRounder) - kRounder, Ints));
}

template <class T>
void quantize_row(const QuantizeTask task, int64_t row) {
  const T* x = task.x.at<T>(row);
  const float weight = task.activation.weights.number_or(row, 1.F);
  const int64_t size = int64_t{1} << task.group_shift;
  const int64_t expert = row / task.live.capacity;
  for (int group = 0; group < task.scales.groups; ++group, x += size) {
    Floats values[kLargestGroup / kLanes];
    Ints largest{};  // as integers, NaN ranks above infinity
    for (int64_t v = 0; v < size / kLanes; ++v) {
      values[v] =
          task.fused ? activate(task.activation, x + v * kLanes, task.width, weight) : load(x + v * kLanes);
      largest = larger(largest, Ints(magnitude(values[v])));
    }
    const GroupScale scale = task.encoding.scale_for(bit_cast<float>(max_lane(largest)));
    task.scales.write(expert, row - expert * task.live.capacity, group, scale.scale);
    uint8_t* codes = task.codes + row * task.width + group * size;
    for (int64_t v = 0; v < size / kLanes; ++v) {
      const Bits code = scale.is_finite() ? encode(task.encoding, values[v] * scale.multiplier) : Bits{};
      store_lanes(codes + v * kLanes, low_bytes(code));
    }
  }
}

template <class T>
void swiglu_row(const SwigluTask& task, int64_t row, T* y) {
  const T* x = task.x.at<T>(row);
  const float weight = task.activation.weights.number_or(row, 1.F);
  for_each_vector(task.width, [&](int64_t i, int count) {
    store(y + i, activate(task.activation, x + i, task.width, weight, count), count);
  });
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
      parallel_for(context, live.count(expert), width, [&](int64_t row, int /*worker*/) {
        quantize_row<decltype(type)>(*this, expert * live.capacity + row);
      });
    }
  });
}

template <>
void SwigluTask::run<kBackend>(const Context& context) const {
  fill_rows(context, live, y, dtype, width, [&](int64_t row, auto* to) { swiglu_row(*this, row, to); });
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
