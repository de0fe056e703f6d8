#include <cstdlib>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "cuda/runtime/device.h"
#include "cuda/runtime/device_guard.cuh"

namespace moesaic {
namespace gpu {
namespace {

// The probe is never launched. Its attributes tell which of the compiled architectures the driver picks, and
// its launch bound tells sm_90a from other code of the same PTX version.
constexpr int kBoundOnSm90a = 64;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ void __launch_bounds__(kBoundOnSm90a) probe_kernel() {}
#else
__global__ void __launch_bounds__(2 * kBoundOnSm90a) probe_kernel() {}
#endif

bool wants_portable_kernels() {
  const char* asked = std::getenv("MOESAIC_CUDA_KERNELS");
  const std::string choice = asked == nullptr ? "" : asked;
  if (!choice.empty() && choice != "portable" && choice != "best")
    throw std::invalid_argument("MOESAIC_CUDA_KERNELS must be best or portable, got " + choice);
  return choice == "portable";
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

cudaFuncAttributes probe(int device) {
  const DeviceGuard guard(device);
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    const std::string card = std::to_string(attribute(cudaDevAttrComputeCapabilityMajor, device)) +
                             std::to_string(attribute(cudaDevAttrComputeCapabilityMinor, device));
    throw std::runtime_error("moesaic was built for " MOESAIC_ARCHITECTURES ", but this card is sm_" + card +
                             ". For a card of sm_80 or later, build again with CUDAARCHS=" + card);
  }
  check(status);
  return attributes;
}

DeviceInfo query(int device) {
  DeviceInfo info{.multiprocessors = attribute(cudaDevAttrMultiProcessorCount, device),
                  .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)};
  const cudaFuncAttributes code = probe(device);
  constexpr int kSm86SharedBytes = 99 << 10;
  if (wants_portable_kernels()) return {info.multiprocessors, kSm86SharedBytes};
  info.dependent_launch = code.ptxVersion >= 90;
  info.clusters = code.ptxVersion >= 90 && attribute(cudaDevAttrClusterLaunch, device) != 0;
  info.wgmma = code.maxThreadsPerBlock == kBoundOnSm90a;
  return info;
}

}  // namespace

const DeviceInfo& device_info(const Context& context) {
  static std::mutex mutex;
  static std::map<int, DeviceInfo> devices;
  const std::lock_guard lock(mutex);
  const int device = context.device.index;
  const auto known = devices.find(device);
  return known != devices.end() ? known->second : devices[device] = query(device);
}

void fill_bytes(const Context& context, void* data, size_t bytes, int value) {
  if (bytes == 0) return;
  const DeviceGuard guard(context.device.index);
  check(cudaMemsetAsync(data, value, bytes, static_cast<cudaStream_t>(context.stream)));
}

}  // namespace gpu

std::string cuda_unavailable_reason() {
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  if (status == cudaSuccess) return devices > 0 ? "" : "no CUDA device was found";
  cudaGetLastError();
  return std::string("no usable GPU: ") + cudaGetErrorString(status);
}

}  // namespace moesaic
