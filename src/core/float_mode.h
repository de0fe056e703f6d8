#pragma once

#include <cfenv>

namespace moesaic {

// While it lives, this thread rounds to nearest and keeps subnormal numbers, whatever the caller has set.
// The kernels rely on both, for instance when they step from 0 to the next float.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    fegetmode(&callers_);
    fesetmode(FE_DFL_MODE);  // NOLINT(performance-no-int-to-ptr)
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { fesetmode(&callers_); }

 private:
  femode_t callers_{};
};

}  // namespace moesaic
