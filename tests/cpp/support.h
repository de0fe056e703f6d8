// Tensors, workspaces and random inputs for the C++ tests. Every buffer has its exact size, for the
// sanitizers.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "core/formats.h"
#include "moesaic/core.h"

namespace moesaic::testing {

inline constexpr DType kFloatTypes[] = {DType::Float32, DType::BFloat16, DType::Float16};

// The relative size of one rounding step.
inline double step_of(DType dtype) {
  if (dtype == DType::Float32) return 1e-5;
  return dtype == DType::Float16 ? 1e-3 : 8e-3;
}

// Starts poisoned. It serves as an output by way of the library's layout, so any output fits it.
class Tensor {
 public:
  Tensor() = default;
  Tensor(DType dtype, const Dims& shape) { allocate(this, View::dense(nullptr, dtype, shape)); }
  Tensor(Tensor&&) = default;
  Tensor& operator=(Tensor&&) = default;

  static Tensor normal(DType dtype, const Dims& shape, float deviation = 1) {
    static std::mt19937 engine(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the tests must repeat
    Tensor tensor(dtype, shape);
    std::normal_distribution<float> draw(0, deviation);
    for (int64_t i = 0; i < shape.product(); ++i) store_float(tensor.view.data, dtype, i, draw(engine));
    return tensor;
  }
  static Tensor indices(const Dims& shape, const std::vector<int32_t>& values) {
    Tensor tensor(DType::Int32, shape);
    std::copy(values.begin(), values.end(), tensor.data<int32_t>());
    return tensor;
  }

  Output out() { return {allocate, this}; }
  template <class T>
  T* data() const {
    return static_cast<T*>(view.data);
  }
  double operator[](int64_t i) const {
    return view.dtype == DType::Int32 ? data<int32_t>()[i] : double{load_float(view.data, view.dtype, i)};
  }
  int64_t size() const { return view.shape.product(); }
  bool operator==(const Tensor& other) const { return bytes_ == other.bytes_; }

  View view;

 private:
  static void* allocate(void* state, const View& layout) {
    auto* self = static_cast<Tensor*>(state);
    int64_t elements = 1;
    for (int axis = 0; axis < layout.shape.rank(); ++axis)
      elements += (layout.shape[axis] - 1) * layout.strides[axis];
    self->bytes_.assign(layout.shape.product() == 0 ? 0 : elements * size_of(layout.dtype), -1);
    self->view = layout;
    return self->view.data = self->bytes_.data();
  }

  std::vector<signed char> bytes_;
};

// Runs `calls` on three threads, with just the workspace that they ask for.
inline void run(const std::function<void(const Context&)>& calls) {
  Context context = Context::cpu(3);
#ifdef __SANITIZE_THREAD__  // it cannot see how GCC's OpenMP synchronises
  context.parallel_for = [](std::int64_t count, Context::Body body, void* state) {
    std::vector<std::jthread> threads;
    for (std::int64_t i = 0; i < count; ++i) threads.emplace_back(body, i, i + 1, state);
  };
#endif
  std::vector<char> workspace(workspace_bytes(context, calls), -1);
  context.workspace = {workspace.data(), workspace.size()};
  calls(context);
}

inline void expect_refused(const std::string& argument, const std::function<void(const Context&)>& calls) {
  try {
    run(calls);
    ADD_FAILURE() << "a wrong " << argument << " was accepted";
  } catch (const std::invalid_argument& error) {
    EXPECT_NE(std::string(error.what()).find(argument), std::string::npos) << error.what();
  }
}

inline double dot(const Tensor& a, const Tensor& b) {
  double sum = 0;
  for (int64_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

// Compares a float32 input's gradient with a central difference of `loss` along a random direction.
inline void expect_gradient(const Tensor& input, const Tensor& gradient, const std::function<double()>& loss,
                            float step = 2e-3F) {
  const Tensor direction = Tensor::normal(DType::Float32, input.view.shape, step);
  const std::vector<float> start(input.data<float>(), input.data<float>() + input.size());
  const auto moved_by = [&](double sign) {
    for (int64_t i = 0; i < input.size(); ++i)
      input.data<float>()[i] = static_cast<float>(start[i] + sign * direction[i]);
    return loss();
  };
  const double difference = (moved_by(1) - moved_by(-1)) / 2;
  moved_by(0);
  EXPECT_NEAR(dot(gradient, direction), difference, 0.02 * step * std::sqrt(dot(gradient, gradient)));
}

// Of `count` values from `first` on, in float64.
inline std::vector<double> softmax(const Tensor& logits, int64_t first, int64_t count) {
  std::vector<double> probabilities(count);
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += probabilities[i] = std::exp(logits[first + i]);
  for (double& probability : probabilities) probability /= sum;
  return probabilities;
}

// Best first, and the lowest index first among equals.
inline std::vector<int> order_of(const std::vector<double>& values) {
  std::vector<int> order(values.size());
  for (size_t i = 0; i < order.size(); ++i) order[i] = static_cast<int>(i);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return values[a] > values[b]; });
  return order;
}

}  // namespace moesaic::testing
