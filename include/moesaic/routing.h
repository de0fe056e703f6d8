// Choosing experts, and moving tokens to them and back. docs/routing.md has the rules.
#pragma once

#include "moesaic/core.h"

namespace moesaic {

/// An id or slot of -1 is dropped. On CUDA, where a bad index cannot be refused, it becomes kBadIndex, which
/// gives NaN wherever it is used.
inline constexpr std::int32_t kBadIndex = -2;

enum class GroupScore : std::uint8_t { Top2, Max };
enum class RouteTies : std::uint8_t { Lowest, Highest };

struct RouteOptions {
  Score score = Score::Softmax;
  std::optional<View> bias;  ///< [E]
  bool renormalize = true;
  double scale = 1;
  std::int64_t num_groups = 1;
  std::optional<std::int64_t> top_groups;
  GroupScore group_score = GroupScore::Top2;
  std::optional<View> ids;   ///< [..., top_k]: weigh these instead of selecting.
  std::optional<View> mask;  ///< [...]
  RouteTies ties = RouteTies::Lowest;
};

/// From logits [..., E], `weights` (float32) and `ids` (int32) of shape [..., top_k], best first.
MOESAIC_API void route(const Context& context, const View& logits, std::int64_t top_k,
                       const RouteOptions& options, const Output& weights, const Output& ids);

/// `ids` are those that `route` returned. Of the options, only `score`, `renormalize` and `scale` matter
/// here.
MOESAIC_API void route_backward(const Context& context, const View& grad_weights, const View& logits,
                                const View& ids, const RouteOptions& options, const Output& grad_logits);

/// All int32.
struct DispatchPlan {
  Output counts;   ///< [E]
  Output offsets;  ///< [E + 1]
  Output slots;    ///< Like ids: each pick's row, or -1.
  Output picks;    ///< [dispatch_rows(...)]: each row's flat index into ids, or -1.
};

MOESAIC_API std::int64_t dispatch_rows(std::int64_t picks, std::int64_t num_experts, std::int64_t align = 1);

/// A stable counting sort of ids [..., k] by expert. Each expert starts at a multiple of `align`.
MOESAIC_API void plan_dispatch(const Context& context, const View& ids, std::int64_t num_experts,
                               std::int64_t align, const DispatchPlan& plan);

/// Copies x [..., H], of any dtype, to `rows` [R, H] and zeroes the unused ones.
MOESAIC_API void dispatch(const Context& context, const View& x, const View& slots, const View& picks,
                          const Output& rows);

/// `combine` without weights.
MOESAIC_API void dispatch_backward(const Context& context, const View& grad_rows, const View& slots,
                                   const View& picks, const Output& grad_x);

/// From weights [..., k], `row_weights` [R] of the same dtype: the weight of each row's pick, or 0.
MOESAIC_API void dispatch_weights(const Context& context, const View& weights, const View& slots,
                                  const View& picks, const Output& row_weights);

MOESAIC_API void dispatch_weights_backward(const Context& context, const View& grad_row_weights,
                                           const View& slots, const View& picks, const Output& grad_weights);

/// y[t] = sum over j of weights[t, j] * rows[slots[t, j]], in the dtype of `rows`.
MOESAIC_API void combine(const Context& context, const View& rows, const std::optional<View>& weights,
                         const View& slots, const View& picks, const Output& y);

/// `grad_weights` is optional, and float32. Only it needs `rows`.
MOESAIC_API void combine_backward(const Context& context, const View& grad_y, const std::optional<View>& rows,
                                  const std::optional<View>& weights, const View& slots, const View& picks,
                                  const Output& grad_rows, const Output& grad_weights = {});

/// In place: bias += rate * sign(mean count - count), compared exactly. The bias must be float32, where
/// small steps do not vanish. `rate` may be a tensor of one element.
MOESAIC_API void update_bias(const Context& context, const View& bias, const View& counts,
                             const PerToken& rate);

}  // namespace moesaic
