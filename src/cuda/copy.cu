// Staging of a strided input: a thread per element.
#include "core/copy.h"
#include "cuda/runtime/launch.cuh"

namespace moesaic {
namespace {

constexpr int kThreads = 256;

__global__ void copy_kernel(const __grid_constant__ CopyProblem problem) {
  gpu::pdl_trigger_and_wait();
  const int64_t element = gpu::global_thread();
  if (element < problem.elements) problem.copy(element, problem.source_offset(element));
}

}  // namespace

template <>
void CopyProblem::run<Backend::Cuda>(const Context& context) const {
  gpu::launch(context, copy_kernel, {ceil_div(elements, kThreads), kThreads}, *this);
}

}  // namespace moesaic
