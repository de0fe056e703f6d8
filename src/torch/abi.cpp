#include "torch/abi.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace moesaic::torch {
namespace {

template <class Function>
void look_up(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr)
    throw std::runtime_error(std::string("PyTorch 2.10 or later is needed; this one lacks ") + name);
}

Abi load() {
  Abi functions;
  void* library = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) throw std::runtime_error("PyTorch must be imported first");
#define MOESAIC_LOOK_UP(result, name, ...) look_up(library, #name, functions.name);
  MOESAIC_TORCH_FUNCTIONS(MOESAIC_LOOK_UP)
  library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  if (library != nullptr) {
    MOESAIC_TORCH_CUDA_FUNCTIONS(MOESAIC_LOOK_UP)
  }
#undef MOESAIC_LOOK_UP
  return functions;
}

}  // namespace

const Abi& abi() {
  static const Abi functions = load();
  return functions;
}

void check(AOTITorchError status, const char* what) {
  if (status != 0) throw std::runtime_error(std::string("moesaic: PyTorch could not ") + what);
}

}  // namespace moesaic::torch
