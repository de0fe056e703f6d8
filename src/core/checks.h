// The checks of one call's arguments. A failed one throws std::invalid_argument, naming call and argument.
#pragma once

#include <vector>

#include "core/describe.h"
#include "core/footprint.h"
#include "core/portable.h"

namespace moesaic {

// The dtypes that an argument accepts.
enum class Accepts : uint8_t { Floating, Integer, Real, Anything };

class Checks {
 public:
  // While the workspace is being measured, views need no memory and their values are not read.
  explicit Checks(const char* operation, Device device = {}, bool measuring = false)
      : operation_(operation), device_(device), measuring_(measuring) {}

  bool on_cuda() const { return device_.kind == Device::Kind::Cuda; }
  bool is_measuring() const { return measuring_; }
  // Whether the values in tensors can be checked without waiting for a device.
  bool can_read_values() const { return !on_cuda() && !measuring_; }

  template <class... Parts>
  void require(bool holds, const Parts&... parts) const {
    if (!holds) fail((describe(parts) + ...));
  }
  void check_range(int64_t value, const char* name, int64_t low, int64_t high) const {
    require(low <= value && value <= high, name, " must be from ", low, " to ", high, ", got ", value);
  }
  template <class Enum>
  void check_choice(Enum value, const char* name, Enum last) const {
    check_range(static_cast<int64_t>(value), name, 0, static_cast<int64_t>(last));
  }
  // The value as a float, which must be finite.
  float finite_float(double value, const char* name) const;

  // Each of these also notes that the call reads the view.
  void check(const View& view, const char* name, Accepts accepts);
  void check_rank(const View& view, const char* name, Accepts accepts, int at_least);
  void check(const View& view, const char* name, Accepts accepts, const Dims& shape);
  void check(const View& view, const char* name, DType dtype, const Dims& shape);
  // One weight for each token, of any real dtype. On the CPU, each must be finite and 0 or more.
  void check_mask(const View& mask);
  // The last dimension of router logits, checked against the limit.
  int experts_of(const View& logits);

  // For a view that the call writes, and perhaps reads too.
  void check_written(const View& view, const char* name, DType dtype, const Dims& shape);
  void check_no_overlap() const;

  // On the CPU, that every value of an integer tensor lies in [low, high].
  void check_values(const View& view, const char* name, int64_t low, int64_t high) const;

 private:
  struct Use {
    const char* name;
    Footprint memory;
    bool written;
  };

  [[noreturn]] void fail(const std::string& message) const;

  const char* operation_;
  Device device_;
  bool measuring_;
  std::vector<Use> uses_;
};

}  // namespace moesaic
