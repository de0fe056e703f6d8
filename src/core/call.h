// One call of an operation: check the arguments, gather inputs, outputs and scratch memory, then run.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "core/copy.h"
#include "core/rows.h"

namespace moesaic {

// The dtypes that an argument accepts.
enum class Accepts : uint8_t { Floating, Index, Real, Anything };

std::string describe(DType dtype);
std::string describe(const Dims& dims);
std::string describe(Device device);
std::string describe(double number);
inline std::string describe(const char* text) { return text; }
inline std::string describe(const std::string& text) { return text; }
template <class Integer, class = std::enable_if_t<std::is_integral_v<Integer>>>
std::string describe(Integer number) {
  return std::to_string(number);
}

// Nothing is written before the first `run`, so a failed check changes nothing.
class Call {
 public:
  Call(const Context& context, const char* operation);

  bool on_cuda() const { return context_.device.kind == Device::Kind::Cuda; }
  // Whether the values in tensors can be checked without waiting for a device.
  bool can_read_values() const { return !on_cuda() && context_.workspace.measured == nullptr; }
  // How many CPU workers may each need scratch memory of their own.
  int workers() const { return on_cuda() ? 0 : larger(context_.threads, 1); }

  template <class... Parts>
  void require(bool holds, const Parts&... parts) const {
    if (!holds) fail((describe(parts) + ...));
  }
  void check_range(int64_t value, const char* name, int64_t low, int64_t high) const;
  template <class Enum>
  void check_choice(Enum value, const char* name, Enum last) const {
    check_range(static_cast<int64_t>(value), name, 0, static_cast<int64_t>(last));
  }
  void check(const View& view, const char* name, Accepts accepts) const;
  void check_rank(const View& view, const char* name, Accepts accepts, int at_least) const;
  void check(const View& view, const char* name, Accepts accepts, const Dims& shape) const;
  void check(const View& view, const char* name, DType dtype, const Dims& shape) const;
  // On the CPU, that every value of an int32 or int64 tensor lies in [low, high].
  void check_values(const View& view, const char* name, int64_t low, int64_t high) const;
  // The last dimension of router logits, checked against the limit.
  int experts_of(const View& logits) const;

  // The view itself if its last dimension has unit stride, its rows are aligned to `alignment` bytes and
  // `rows_of` can address them. Otherwise a dense copy, made at the first `run`.
  View readable(const View& view, int inner_rank = 1, int alignment = 1);
  static bool addressable(const View& view, int inner_rank);
  static Rows rows_of(const View& view, int inner_rank = 1);
  Rows rows(const View& view, int inner_rank = 1) { return rows_of(readable(view, inner_rank), inner_rank); }
  Values values(const View& view) { return {rows(view, 0), view.dtype}; }
  // Row-major and aligned to 16 bytes.
  const void* dense(const View& view);
  const float* dense_floats(const View& view);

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
    return static_cast<T*>(scratch_bytes(static_cast<size_t>(count) * sizeof(T)));
  }

  // Makes the copies that inputs need. False when the caller only asked for the workspace's size.
  bool start();
  template <class Task>
  void run(const Task& task) {
    if (start()) run_task(context_, task);
  }

 private:
  [[noreturn]] void fail(const std::string& message) const;
  void* scratch_bytes(size_t bytes);
  View staged(const View& view, DType dtype);

  const Context& context_;
  const char* operation_;
  size_t used_ = 0;
  std::vector<CopyTask> copies_;
};

}  // namespace moesaic
