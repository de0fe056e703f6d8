#include "cpu/parallel.h"
#include "quantize/tasks.h"

namespace moesaic {
namespace {

using namespace cpu;

constexpr int kLargestGroup = 256;

// The rounded SiLU of every 16-bit value. Real gates use a few KiB of it, and a lookup beats the exponential.
template <class T>
struct SiluTable {
  float values[1 << 16];

  SiluTable() {
    for (uint32_t first = 0; first < 1 << 16; first += kLanes) {
      T gates[kLanes];
      store_lanes(gates, narrow(Bits(lane_indices()) + first));
      store(values + first, rounded<T>(silu(load(gates))));
    }
  }
};

// SwiGLU along one row.
template <class T>
class Activator {
 public:
  Activator(const Activation& activation, const T* row, int64_t width, int64_t index)
      : activation_(activation),
        gate_(row),
        up_(row + width),
        weight_(activation.weights.number_or(index, 1.F)) {
    if constexpr (sizeof(T) == 2) {
      static const SiluTable<T> table;
      table_ = table.values;
    }
  }

  MOESAIC_SHARED Floats at(int64_t column, int count = kLanes) const {
    Floats up = load(up_ + column, count);
    T capped[kLanes];
    const T* gate = gate_ + column;
    if (activation_.is_limited()) {
      up = activation_.capped_up(up);
      store(capped, activation_.capped_gate(load(gate, count)));
      gate = capped;
    }
    const Floats activated =
        sizeof(T) == 2 ? gather(table_, widen(load_lanes<Shorts>(gate, count))) : silu(load(gate, count));
    const Floats product = rounded<T>(activated * up);
    return activation_.weights ? rounded<T>(product * weight_) : product;
  }

 private:
  Activation activation_;
  const T* gate_;
  const T* up_;
  float weight_;
  const float* table_ = nullptr;
};

MOESAIC_SHARED Bits encode(const Encoding& encoding, Floats scaled) {
  if (!encoding.int8) return encode_e4m3(scaled);
  constexpr float kRounder = 0x1.8p23F;  // adding it rounds to an integer, ties to even
  scaled = clamped(scaled, splat(-127), splat(127));
  return Bits(__builtin_convertvector(encoding.toward_zero ? scaled : (scaled + kRounder) - kRounder, Ints));
}

template <class T>
void quantize_row(const QuantizeTask task, int64_t row) {
  const T* x = task.x.at<T>(row);
  const Activator<T> activator(task.activation, x, task.fused ? task.width : 0, row);
  const int64_t size = int64_t{1} << task.group_shift;
  const int64_t expert = row / task.live.capacity;
  for (int group = 0; group < task.scales.groups; ++group, x += size) {
    Floats values[kLargestGroup / kLanes];
    Ints largest{};  // as integers, NaN ranks above infinity
    for (int64_t v = 0; v < size / kLanes; ++v) {
      values[v] = task.fused ? activator.at(group * size + v * kLanes) : load(x + v * kLanes);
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
  const Activator<T> activator(task.activation, task.x.at<T>(row), task.width, row);
  for_each_vector(task.width, [&](int64_t i, int count) { store(y + i, activator.at(i, count), count); });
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
