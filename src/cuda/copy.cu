#include "core/copy.h"
#include "cuda/launch.cuh"

namespace moesaic {
namespace {

constexpr int kThreads = 256;

__global__ void copy_kernel(const __grid_constant__ CopyTask task) {
  cuda::await_inputs();
  const int64_t element = cuda::global_thread();
  if (element < task.elements) task.copy(element, task.source_offset(element));
}

}  // namespace

template <>
void CopyTask::run<Backend::Cuda>(const Context& context) const {
  cuda::launch(context, copy_kernel, {ceil_div(elements, kThreads), kThreads}, *this);
}

}  // namespace moesaic
