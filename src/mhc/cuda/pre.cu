// The schedule of mhc_pre, mhc_post_pre and mhc_head: a projection kernel, then a collapse kernel.
//
// For many tokens the collapse runs beside the projection, a few tiles behind it, and finds the residual
// still in L2; memory then sees the residual once. It is the same two kernels either way, so the bits are
// too.
//
// This cannot hang. The projection waits for nobody, and dependent launch starts the collapse only when every
// block of the projection is running or done. Where there is no dependent launch they simply run in turn.
#include "mhc/cuda/streams.cuh"

namespace moesaic {

template <>
void MhcPreTask::run<Backend::Cuda>(const Context& context) const {
  if (!shape.is_tuned()) {
    if (mixes) update.run<Backend::Cuda>(context);
    cuda::launch_general_projection(context, *this);
    return cuda::launch_collapse(context, *this, false);
  }
  // A residual under this size stays in L2 anyway, and zeroing the arrivals would only add a launch.
  constexpr int64_t kLargestInL2 = 12 << 20;
  const bool overlapped =
      cuda::device_info(context).hopper_code && shape.offset(shape.tokens, 0) * 2 > kLargestInL2;
  if (overlapped) cuda::fill_bytes(context, arrivals, ceil_div(shape.tokens, kTile) * sizeof(uint32_t), 0);
  cuda::launch_tuned_projection(context, *this, overlapped);
  cuda::launch_collapse(context, *this, overlapped);
}

}  // namespace moesaic
