#include "core/arena.h"

#include "core/portable.h"

namespace moesaic {
namespace {

constexpr int64_t kAlignment = 256;

thread_local Arena* innermost = nullptr;

size_t padded(size_t bytes) { return round_up(static_cast<int64_t>(bytes), kAlignment); }

}  // namespace

Arena::Arena(const Workspace& workspace) : workspace_(workspace), outer_(innermost) {
  innermost = this;
  for (const Arena* outer = outer_; outer != nullptr; outer = outer->outer_) {
    if (outer->workspace_.data == workspace.data && outer->workspace_.measured == workspace.measured)
      used_ = larger(used_, outer->used_);
  }
}

Arena::~Arena() {
  innermost = outer_;
  for (void* block : to_release_) workspace_.release(workspace_.state, block);
}

// The buffer may start anywhere, so it has to be one alignment step longer than what is used.
size_t Arena::needed_for(size_t bytes) const { return used_ + padded(bytes) + kAlignment; }

bool Arena::has_room_for(size_t bytes) const {
  return workspace_.allocate != nullptr || workspace_.measured != nullptr ||
         needed_for(bytes) <= workspace_.bytes;
}

void* Arena::take(size_t bytes) {
  if (workspace_.allocate != nullptr) {
    void* block = workspace_.allocate(workspace_.state, bytes);
    if (workspace_.release != nullptr) to_release_.push_back(block);
    return block;
  }
  if (workspace_.measured != nullptr) *workspace_.measured = larger(*workspace_.measured, needed_for(bytes));
  const size_t offset = used_;
  used_ += padded(bytes);
  if (workspace_.measured != nullptr) return nullptr;
  const int64_t misalignment = -reinterpret_cast<int64_t>(workspace_.data) & (kAlignment - 1);
  return static_cast<char*>(workspace_.data) + misalignment + offset;
}

}  // namespace moesaic
