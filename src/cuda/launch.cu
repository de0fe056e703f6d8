#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "cuda/launch.cuh"

namespace moesaic {
namespace cuda {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("moesaic: CUDA failed: ") + cudaGetErrorString(status));
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_;
  int previous_ = 0;
};

__global__ void version_probe() {}

DeviceInfo query(int device) {
  const DeviceGuard guard(device);
  DeviceInfo info{};
  cudaFuncAttributes probe{};
  check(cudaDeviceGetAttribute(&info.multiprocessors, cudaDevAttrMultiProcessorCount, device));
  check(cudaDeviceGetAttribute(&info.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  check(cudaFuncGetAttributes(&probe, version_probe));
  info.hopper_code = probe.ptxVersion >= 90;
  return info;
}

// Raises the kernel's limit to the device's, once, so that concurrent launches cannot lower it for each
// other.
void allow_shared_memory(const Context& context, const void* kernel) {
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, bool> allowed;
  const int limit = device_info(context).shared_bytes;
  const std::lock_guard lock(mutex);
  bool& done = allowed[{context.device.index, kernel}];
  if (done) return;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             limit - static_cast<int>(attributes.sharedSizeBytes)));
  done = true;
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

void launch_erased(const Context& context, const void* kernel, const Launch& shape, void** arguments) {
  if (shape.blocks == 0) return;
  if (shape.blocks > INT32_MAX) throw std::invalid_argument("moesaic: too many rows for one call");
  const DeviceGuard guard(context.device.index);
  if (shape.shared_bytes > 0) allow_shared_memory(context, kernel);

  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (device_info(context).hopper_code && shape.starts_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{
      dim3(static_cast<unsigned>(shape.blocks)), dim3(shape.threads), shape.shared_bytes,
      static_cast<cudaStream_t>(context.stream), attributes,          count};
  check(cudaLaunchKernelExC(&config, kernel, arguments));
}

void fill_bytes(const Context& context, void* data, size_t bytes, int value) {
  if (bytes == 0) return;
  const DeviceGuard guard(context.device.index);
  check(cudaMemsetAsync(data, value, bytes, static_cast<cudaStream_t>(context.stream)));
}

}  // namespace cuda

std::string cuda_unavailable_reason() {
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  if (status == cudaSuccess) return devices > 0 ? "" : "no CUDA device was found";
  cudaGetLastError();
  return std::string("no usable GPU: ") + cudaGetErrorString(status);
}

}  // namespace moesaic
