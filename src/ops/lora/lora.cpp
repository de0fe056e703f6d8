#include "ops/lora/lora.h"

#include "core/call.h"
#include "ops/lora/problem.h"

namespace moesaic {

void add_low_rank(const Context& context, const View& base, const View& thin, const View& factor,
                  const std::optional<View>& offsets, double scale, const Output& y) {
  Call call(context, "add_low_rank");
  call.require(call.on_cuda(), "runs only on CUDA");
  call.check_rank(base, "base", Accepts::Floating, 1);
  call.require(factor.shape.rank() == 3, "factor must have 3 dimensions, got ", factor.shape);
  const int64_t width = base.shape[-1];
  const int64_t rank = factor.shape[2];
  const int64_t experts = offsets ? offsets->shape.product() - 1 : 1;
  call.require(base.dtype != DType::Float32, "base must have 16 bits");
  call.require(width % 8 == 0 && rank % 8 == 0, "the width and the rank must be multiples of 8, got ", width,
               " and ", rank);
  call.check_range(rank, "the rank", 0, 1 << 20);
  call.check(thin, "thin", base.dtype, base.shape.without_last().followed_by({rank}));
  call.check(factor, "factor", base.dtype, {experts, width, rank});
  if (offsets) call.check(*offsets, "offsets", DType::Int32, {experts + 1});

  [[maybe_unused]] const LowRankProblem problem{
      .base = call.dense(base),
      .thin = call.dense(thin),
      .factor = call.dense(factor),
      .offsets = offsets ? static_cast<const int32_t*>(call.dense(*offsets)) : nullptr,
      .dtype = base.dtype,
      .rows = base.shape.without_last().product(),
      .width = width,
      .rank = rank,
      .experts = experts,
      .scale = call.finite_float(scale, "scale"),
      .y = call.output(y, "y", base.dtype, base.shape)};
#ifdef MOESAIC_WITH_CUDA
  if (call.start()) problem.run<Backend::Cuda>(context);
#endif
}

}  // namespace moesaic
