// Calling the CUDA runtime on a given device, without a trace on the caller's thread.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

namespace moesaic::gpu {

// Throws std::runtime_error unless `status` is success.
void check(cudaError_t status);

// Asking the runtime for it saves linking libcuda, which a machine without a GPU lacks.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  return reinterpret_cast<Function*>(function);
}

// It restores the thread's context, not its device number. A thread that has no context reports device 0,
// and setting that device again would create a context there, which takes hundreds of MiB.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

}  // namespace moesaic::gpu
