// Registers the ops, and exports the few C functions that the Python package calls through ctypes.
#include "torch/declare.h"

namespace moesaic::torch {
namespace {

constexpr const char* kNamespace = "_moesaic";

thread_local std::string last_refusal;

// Text for Python to copy before this thread's next call.
const char* keep(const std::string& text) {
  thread_local std::string kept;
  kept = text;
  return kept.c_str();
}

Library register_ops() {
  Library library;
  for (const auto declare : {declare_routing, declare_losses, declare_quantize, declare_experts, declare_norm,
                             declare_attention, declare_mhc, declare_log_probs})
    declare(library);
  TorchLibraryHandle definitions = nullptr;
  check(abi().aoti_torch_library_init_fragment(kNamespace, "moesaic", 0, &definitions), "open an op library");
  std::vector<std::pair<std::string, BoxedFunction>> overloads;
  for (const auto& [signature, function] : library.entries()) {
    // Tracers see the first, on which Python registers the gradient. Eager calls take the second, which has
    // no Python kernel in its way.
    for (const char* overload : {"", ".direct"}) {
      const std::string& name =
          overloads.emplace_back(std::string(signature->name()) + overload, function).first;
      check(abi().aoti_torch_library_def(definitions, (name + signature->schema()).c_str()), "define an op");
    }
  }
  for (const char* key : {"CPU", "CUDA"}) {
    TorchLibraryHandle kernels = nullptr;
    check(abi().aoti_torch_library_init_impl(kNamespace, key, "moesaic", 0, &kernels), "open an op library");
    for (const auto& [name, function] : overloads)
      check(abi().torch_library_impl(kernels, name.c_str(), function, kAbiVersion), "register a kernel");
  }
  return library;
}

const Library& library() {
  static const Library registered = register_ops();
  return registered;
}

}  // namespace

void note_refusal(const std::invalid_argument& error) { last_refusal = error.what(); }

extern "C" {

// Returns an error message, or null.
MOESAIC_API const char* moesaic_register() {
  try {
    cpu_instruction_set();  // a bad override is reported at import
    library();
    return nullptr;
  } catch (const std::exception& error) {
    return keep(error.what());
  }
}

MOESAIC_API const char* moesaic_choices(const char* op) {
  for (const auto& [signature, function] : library().entries()) {
    if (std::string_view(signature->name()) == op) return keep(signature->choices_as_json());
  }
  return "{}";
}

MOESAIC_API const char* moesaic_last_refusal() { return last_refusal.c_str(); }
MOESAIC_API const char* moesaic_cpu_instruction_set() { return cpu_instruction_set(); }
MOESAIC_API const char* moesaic_cuda_unavailable_reason() { return keep(cuda_unavailable_reason()); }
MOESAIC_API void moesaic_poison_allocations(int on) { poisons_allocations = on != 0; }
MOESAIC_API void moesaic_measure_workspace(int on) { measures_workspace = on != 0; }
}

}  // namespace moesaic::torch
