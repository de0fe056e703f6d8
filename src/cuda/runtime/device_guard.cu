#include <stdexcept>
#include <string>

#include "cuda/runtime/device_guard.cuh"

namespace moesaic::gpu {
namespace {

struct Driver {
  decltype(&cuCtxGetCurrent) get_context = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(&cuCtxSetCurrent) set_context = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("moesaic: CUDA ") +
                           (status == cudaErrorMemoryAllocation
                                ? "out of memory."
                                : "failed: " + std::string(cudaGetErrorString(status))));
}

DeviceGuard::DeviceGuard(int device) {
  driver().get_context(&previous_);
  int current = -1;
  if (previous_ != nullptr) check(cudaGetDevice(&current));
  switched_ = current != device;
  if (switched_) check(cudaSetDevice(device));
}

DeviceGuard::~DeviceGuard() {
  if (switched_) driver().set_context(previous_);
}

}  // namespace moesaic::gpu
