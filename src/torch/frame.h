// One call of a registered op. An op reads its arguments from the frame in the schema's order, then calls the
// library with `context()` and `output(i)`. It returns, as a list, the outputs that the library filled.
#pragma once

#include <array>
#include <exception>
#include <memory>
#include <vector>

#include "moesaic/core.h"
#include "torch/abi.h"

namespace moesaic::torch {

// For tests: fill every output and workspace with garbage before the kernel runs.
void poison_allocations(bool on);

class Frame {
 public:
  explicit Frame(StableIValue* stack) : stack_(stack) { owned_.reserve(16); }

  // The op owns what is on the stack, so reading never throws; a failure waits for `context()`.
  View tensor() { return view_of(next()); }
  std::optional<View> optional_tensor();
  std::vector<View> tensors();
  int64_t integer() { return static_cast<int64_t>(next()); }
  std::optional<int64_t> optional_integer();
  double number();
  std::optional<double> optional_number();
  bool flag() { return (next() & 0xffU) != 0; }
  template <class Enum>
  Enum choice() {
    return static_cast<Enum>(next());
  }

  // On the device of the first tensor.
  const Context& context();
  Output output(int index) { return {allocate_output, &(results_[index] = {this})}; }
  Output output_if(bool wanted, int index) { return wanted ? output(index) : Output{}; }
  void return_outputs();
  void return_second(int64_t value) { stack_[1] = static_cast<StableIValue>(value); }

 private:
  struct Delete {
    void operator()(AtenTensorHandle handle) const { abi().aoti_torch_delete_tensor_object(handle); }
  };
  using Tensor = std::unique_ptr<AtenTensorOpaque, Delete>;
  struct Result {
    Frame* frame = nullptr;
    Tensor tensor;
  };

  static void* allocate_output(void* result, const View& layout);
  static void* allocate_workspace(void* frame, size_t bytes);
  void* allocate(const View& layout, Tensor& into);
  StableIValue next() { return stack_[read_++]; }
  std::optional<StableIValue> next_optional();
  View view_of(StableIValue value);
  View inspect(AtenTensorHandle handle);

  StableIValue* stack_;
  int read_ = 0;
  std::vector<Tensor> owned_;
  std::array<Result, 9> results_;
  std::exception_ptr failure_;
  int32_t first_dtype_ = -1;  // PyTorch's, for an output of a dtype that the library sees as opaque
  Context context_;
};

class Library {
 public:
  Library();

  // `signature` is the schema without its result.
  template <void (*kOp)(Frame&)>
  void define(const std::string& signature, const char* result = "Tensor[]") {
    add(signature, result,
        [](StableIValue* stack, uint64_t /*inputs*/, uint64_t outputs) { run_op(kOp, stack, outputs > 0); });
  }

 private:
  static void run_op(void (*op)(Frame&), StableIValue* stack, bool has_outputs);
  void add(const std::string& signature, const char* result, BoxedFunction function);

  TorchLibraryHandle definitions_ = nullptr;
  std::array<TorchLibraryHandle, 2> kernels_{};
};

void define_routing(Library& library);
void define_losses(Library& library);
void define_quantize(Library& library);
void define_mhc(Library& library);
void define_log_probs(Library& library);

}  // namespace moesaic::torch
