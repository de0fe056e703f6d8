#include <map>
#include <mutex>
#include <stdexcept>

#include "cuda/runtime/device_guard.cuh"
#include "cuda/runtime/launch.cuh"

namespace moesaic::gpu {
namespace {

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

void launch_erased(const Context& context, const void* kernel, const Launch& shape, void** arguments) {
  if (shape.blocks == 0) return;
  if (shape.blocks > INT32_MAX) throw std::invalid_argument("moesaic: too many rows for one call");
  const DeviceGuard guard(context.device.index);
  if (shape.shared_bytes > 0) allow_shared_memory(context, kernel);

  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (device_info(context).dependent_launch && shape.dependent) {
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

}  // namespace moesaic::gpu
