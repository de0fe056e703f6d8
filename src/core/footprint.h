// The memory that a view touches, to find outputs that overlap other arguments.
#pragma once

#include "moesaic/core.h"

namespace moesaic {

// Byte addresses [begin, end). Of every `period` bytes only the first `run` are used, so a buffer that lies
// between the rows of a strided view does not count as overlapping it.
class Footprint {
 public:
  explicit Footprint(const View& view);

  bool overlaps(const Footprint& other) const;

 private:
  bool has_gap_around(const Footprint& other) const;

  std::int64_t begin_;
  std::int64_t end_;
  std::int64_t period_ = 0;
  std::int64_t run_ = 0;
};

}  // namespace moesaic
