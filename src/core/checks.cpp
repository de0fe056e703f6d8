#include "core/checks.h"

#include <cfloat>
#include <stdexcept>

#include "core/layout.h"

namespace moesaic {
namespace {

bool is_accepted(DType dtype, Accepts accepts) {
  switch (accepts) {
    case Accepts::Floating:
      return dtype == DType::Float32 || dtype == DType::Float16 || dtype == DType::BFloat16;
    case Accepts::Integer:
      return dtype >= DType::Int8 && dtype <= DType::Int64;
    case Accepts::Real:
      return dtype <= DType::Bool && dtype != DType::Float8E4M3;
    default:
      return true;
  }
}

template <class Number, class Visit>
void for_each_value(const View& view, const Visit& visit) {
  const CopyProblem walk = walk_of(view);
  const int bytes = size_of(view.dtype);
  for (int64_t i = 0; i < walk.elements; ++i)
    visit(load_number<Number>(walk.source + walk.source_offset(i) * bytes, view.dtype));
}

}  // namespace

void Checks::fail(const std::string& message) const {
  throw std::invalid_argument(operation_ + (": " + message));
}

float Checks::finite_float(double value, const char* name) const {
  require(std::abs(value) <= FLT_MAX, name, " must be finite in float32, got ", value);
  return static_cast<float>(value);
}

void Checks::check(const View& view, const char* name, Accepts accepts) {
  constexpr const char* kExpected[] = {"float32, float16 or bfloat16", "an integer tensor",
                                       "a bool, integer or floating tensor", "a tensor"};
  require(view.device == device_, name, " must be on ", device_, ", got ", view.device);
  require(is_accepted(view.dtype, accepts), name, " must be ", kExpected[static_cast<int>(accepts)], ", got ",
          view.dtype);
  bool well_formed = view.strides.rank() == view.shape.rank();
  for (int axis = 0; axis < view.shape.rank(); ++axis) well_formed = well_formed && view.shape[axis] >= 0;
  require(well_formed, name, " must have sizes of 0 or more and a stride for each, got shape ", view.shape,
          " and strides ", view.strides);
  require(view.data != nullptr || view.shape.product() == 0 || measuring_, name,
          " must point to memory, got a null pointer");
  uses_.reserve(16);
  uses_.push_back({name, Footprint(view), false});
}

void Checks::check_rank(const View& view, const char* name, Accepts accepts, int at_least) {
  check(view, name, accepts);
  require(view.shape.rank() >= at_least, name, " must have at least ", at_least, " dimensions, got shape ",
          view.shape);
}

void Checks::check(const View& view, const char* name, Accepts accepts, const Dims& shape) {
  check(view, name, accepts);
  require(view.shape == shape, name, " must have shape ", shape, ", got ", view.shape);
}

void Checks::check(const View& view, const char* name, DType dtype, const Dims& shape) {
  check(view, name, Accepts::Anything, shape);
  require(view.dtype == dtype, name, " must be ", dtype, ", got ", view.dtype);
}

void Checks::check_mask(const View& mask) {
  check(mask, "mask", Accepts::Real);
  if (!can_read_values() || mask.dtype == DType::Bool) return;
  for_each_value<double>(mask, [&](double weight) {
    require(is_mask_weight(weight), "mask must be finite and 0 or more, with 0 for padding, got ", weight,
            "; for an additive mask, pass mask == 0");
  });
}

int Checks::experts_of(const View& logits) {
  check_rank(logits, "logits", Accepts::Floating, 1);
  require(logits.shape[-1] >= 1 && logits.shape[-1] <= kMaxExperts, "logits must have from 1 to ",
          kMaxExperts, " experts in the last dimension, got shape ", logits.shape);
  return static_cast<int>(logits.shape[-1]);
}

void Checks::check_written(const View& view, const char* name, DType dtype, const Dims& shape) {
  check(view, name, dtype, shape);
  uses_.back().written = true;
}

void Checks::check_no_overlap() const {
  for (const Use& output : uses_) {
    if (!output.written) continue;
    for (const Use& other : uses_) {
      require(&other == &output || !output.memory.overlaps(other.memory), output.name,
              " must not overlap the memory of ", other.name);
    }
  }
}

void Checks::check_values(const View& view, const char* name, int64_t low, int64_t high) const {
  if (can_read_values())
    for_each_value<int64_t>(view, [&](int64_t value) { check_range(value, name, low, high); });
}

}  // namespace moesaic
