// Registers the ops, and exports the few C functions that the Python package calls through ctypes.
#include <stdexcept>

#include "torch/frame.h"

namespace moesaic::torch {
namespace {

constexpr const char* kNamespace = "_moesaic";

// Text for Python to copy before this thread's next call.
const char* keep(const std::string& text) {
  thread_local std::string kept;
  kept = text;
  return kept.c_str();
}

// Newer versions of PyTorch turn a std::invalid_argument into a RuntimeError. This lets Python recognise
// ours.
thread_local std::string last_refusal;

}  // namespace

Library::Library() {
  check(abi().aoti_torch_library_init_fragment(kNamespace, "moesaic", 0, &definitions_) |
            abi().aoti_torch_library_init_impl(kNamespace, "CPU", "moesaic", 0, &kernels_.front()) |
            abi().aoti_torch_library_init_impl(kNamespace, "CUDA", "moesaic", 0, &kernels_.back()),
        "open an op library");
}

void Library::run_op(void (*op)(Frame&), StableIValue* stack, bool has_outputs) {
  try {
    Frame frame(stack);
    op(frame);
    if (has_outputs) frame.return_outputs();
  } catch (const std::invalid_argument& error) {
    last_refusal = error.what();
    throw;
  }
}

void Library::add(const std::string& signature, const char* result, BoxedFunction function) {
  check(abi().aoti_torch_library_def(definitions_, (signature + " -> " + result).c_str()), "define an op");
  const std::string name = signature.substr(0, signature.find('('));
  for (TorchLibraryHandle kernels : kernels_)
    check(abi().torch_library_impl(kernels, name.c_str(), function, kAbiVersion), "register a kernel");
}

extern "C" {

// Returns an error message, or null.
MOESAIC_API const char* moesaic_register() {
  try {
    cpu_instruction_set();  // a bad override is reported at import
    [[maybe_unused]] static const Library library = [] {
      Library ops;
      for (const auto define : {define_routing, define_losses, define_quantize, define_mhc, define_log_probs})
        define(ops);
      return ops;
    }();
    return nullptr;
  } catch (const std::exception& error) {
    return keep(error.what());
  }
}

MOESAIC_API const char* moesaic_last_refusal() { return last_refusal.c_str(); }
MOESAIC_API const char* moesaic_cpu_instruction_set() { return cpu_instruction_set(); }
MOESAIC_API const char* moesaic_cuda_unavailable_reason() { return keep(cuda_unavailable_reason()); }
MOESAIC_API void moesaic_poison_allocations(int on) { poison_allocations(on != 0); }
}

}  // namespace moesaic::torch
