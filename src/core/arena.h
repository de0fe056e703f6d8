// The scratch memory of one call.
#pragma once

#include <vector>

#include "moesaic/core.h"

namespace moesaic {

// A stack allocator over a Workspace. An arena that opens while another on the same thread holds the same
// workspace continues after that one's blocks, and gives its own back when it closes. So an operation may
// call others with the context that it got, and `workspace_bytes` reports the deepest nesting.
//
// Closing only ends the queuing of work: the stream's order protects a block until its kernels have run.
class Arena {
 public:
  explicit Arena(const Workspace& workspace);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // The size that a workspace buffer must have if `bytes` more are taken.
  std::size_t needed_for(std::size_t bytes) const;
  bool has_room_for(std::size_t bytes) const;
  // From a buffer, aligned to 256 bytes. Null while the workspace is only being measured.
  void* take(std::size_t bytes);

 private:
  const Workspace& workspace_;
  Arena* const outer_;
  std::size_t used_ = 0;
  std::vector<void*> to_release_;
};

}  // namespace moesaic
