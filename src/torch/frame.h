// One call of a registered op: from PyTorch's stack to the C++ function's parameters, and its results back.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <forward_list>
#include <span>
#include <type_traits>

#include "moesaic/gemm.h"
#include "torch/signature.h"
#include "torch/tensor.h"

namespace moesaic::torch {

// For tests. Each output and workspace is filled with garbage before the kernel runs.
extern std::atomic<bool> poisons_allocations;
// For tests. The workspace is one buffer of the size that `workspace_bytes` measures, as a C++ caller's is.
extern std::atomic<bool> measures_workspace;

class Frame {
 public:
  static constexpr int kMaxResults = 12;

  Frame(const Signature& signature, StableIValue* stack);

  // Each takes the signature's next parameter. The op owns what is on the stack and must release all of it,
  // so reading never throws: a refusal waits for `run`.
  void read(View& view) { view = view_of(next(), next_parameter()).view; }
  void read(std::optional<View>& view);
  void read(std::span<const View>& views);
  void read(PerToken& option);
  void read(Weight& weight);
  void read(Output& output);
  template <class Number>
  void read(Number& number) {
    next_parameter();
    number = decode<Number>(next());
  }
  template <class Number>
  void read(std::optional<Number>& number) {
    next_parameter();
    if (const auto value = next_optional()) number = decode<Number>(*value);
  }

  // Calls `function` with the context of the tensors' device, and leaves the outputs on the stack.
  template <class Function>
  void run(const Function& function) {
    start();
    if (measures_workspace) use_exact_workspace(workspace_bytes(context_, function));
    if constexpr (std::is_void_v<decltype(function(context_))>) {
      function(context_);
      return_outputs();
    } else {
      const auto result = static_cast<StableIValue>(function(context_));
      return_outputs();
      stack_[result_count_] = result;
    }
  }

 private:
  struct Result {
    Frame* frame = nullptr;
    bool optional = false;
    Tensor tensor;
  };

  template <class Number>
  static Number decode(StableIValue value) {
    if constexpr (std::is_same_v<Number, double>) {
      return std::bit_cast<double>(value);
    } else if constexpr (std::is_same_v<Number, bool>) {
      return (value & 0xffU) != 0;
    } else {
      return static_cast<Number>(value);
    }
  }

  StableIValue next() { return *unread_++; }
  const Parameter& next_parameter() { return *parameter_++; }
  std::optional<StableIValue> next_optional();
  Inspected view_of(StableIValue value, const Parameter& parameter);

  void start();
  void use_exact_workspace(size_t bytes);
  void* new_tensor(const View& layout, Tensor& into);
  static void* allocate_output(void* result, const View& layout);
  static void* allocate_scratch(void* frame, size_t bytes);
  static void release_scratch(void* frame, void* block);
  void return_outputs();

  const Signature& signature_;
  const Parameter* parameter_;
  StableIValue* stack_;
  StableIValue* unread_;
  std::vector<Tensor> arguments_;
  std::forward_list<std::vector<View>> lists_;
  std::vector<std::pair<void*, Tensor>> scratch_;
  std::array<Result, kMaxResults> results_;
  int result_count_ = 0;
  std::string refusal_;
  int32_t first_dtype_ = -1;  // PyTorch's, for an output of a dtype that the library sees as opaque
  Context context_;
};

}  // namespace moesaic::torch
