// One call of an operation: check the arguments, gather inputs, outputs and scratch memory, then run.
#pragma once

#include <vector>

#include "core/arena.h"
#include "core/checks.h"
#include "core/float_mode.h"
#include "core/layout.h"

namespace moesaic {

// Nothing is written before `start` or the first `run`, so a failed check changes nothing. An input that a
// kernel cannot read in place is staged: it is copied to scratch memory at that point.
class Call : public Checks {
 public:
  Call(const Context& context, const char* operation);

  const Context& context() const { return context_; }

  // The view itself if it `is_readable`, and otherwise a dense copy.
  View readable(const View& view, int inner_rank = 1, int alignment = 1);
  Rows rows(const View& view, int inner_rank = 1) { return rows_of(readable(view, inner_rank), inner_rank); }
  Values values(const View& view) { return {rows(view, 0), view.dtype}; }
  // The view itself if it is int32 or int64, which is all that `load_index` reads, and otherwise a wider
  // copy.
  View indices(const View& view);
  Values index_rows(const View& view);
  // For a tensor, `scalar` is set to `neutral`, so that checks of the scalar pass.
  Setting setting(const PerToken& option, const char* name, Accepts accepts, const Dims& tokens,
                  double neutral);
  // Row-major and aligned to 16 bytes.
  const void* dense(const View& view, DType dtype);
  const void* dense(const View& view) { return dense(view, view.dtype); }
  const float* dense_floats(const View& view) {
    return static_cast<const float*>(dense(view, DType::Float32));
  }

  void* output(const Output& output, const char* name, const View& layout);
  template <class T = void>
  T* output(const Output& to, const char* name, DType dtype, const Dims& shape) {
    return static_cast<T*>(output(to, name, View::dense(nullptr, dtype, shape, context_.device)));
  }
  template <class T = void>
  T* optional_output(const Output& to, const char* name, DType dtype, const Dims& shape) {
    return to ? output<T>(to, name, dtype, shape) : nullptr;
  }
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(scratch_bytes(count * static_cast<int64_t>(sizeof(T))));
  }

  // Stages the inputs. False when the caller only asked for the workspace's size.
  bool start();
  template <class Problem>
  void run(const Problem& problem) {
    if (start()) run_on_backend(context_, problem);
  }

  // For the operations that have no CUDA kernels.
  void require_cpu() const { require(!on_cuda(), "runs only on the CPU, got a tensor on ", context_.device); }
  template <class Problem>
  void run_on_cpu(const Problem& problem) {
    if (start()) moesaic::run_on_cpu(context_, problem);
  }

 private:
  void* scratch_bytes(int64_t bytes);
  View staged(const View& view, DType dtype);

  const Context& context_;
  DefaultFloatMode float_mode_;
  Arena arena_;
  std::vector<CopyProblem> copies_;
};

}  // namespace moesaic
