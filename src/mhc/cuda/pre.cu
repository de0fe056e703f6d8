// The schedule of mhc_pre, mhc_post_pre and mhc_head: a single pass, or a projection and then a collapse.
// Both add in the same order, so the choice does not show in the bits.
#include "mhc/cuda/streams.cuh"

namespace moesaic {
namespace {

bool suits_single_pass(const MhcPreTask& task) {
  // A residual under this size stays in L2 anyway, and two kernels end sooner than an exchange between
  // blocks.
  constexpr int64_t kFewestBytes = 8 << 20;
  // A smaller team owns more tokens of each tile than it can answer in time.
  constexpr int kFewestSlices = 8;
  return task.shape.offset(task.shape.tokens, 0) * 2 > kFewestBytes && task.slices >= kFewestSlices;
}

}  // namespace

template <>
void MhcPreTask::run<Backend::Cuda>(const Context& context) const {
  if (shape.is_tuned()) {
    if (suits_single_pass(*this) && cuda::launch_single_pass(context, *this)) return;
    cuda::launch_tuned_projection(context, *this);
  } else {
    if (mixes) update.run<Backend::Cuda>(context);
    cuda::launch_general_projection(context, *this);
  }
  cuda::launch_collapse(context, *this);
}

}  // namespace moesaic
