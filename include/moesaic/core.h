// What every operation takes: a context, views of its inputs, and places for its outputs.
//
// Operations never allocate tensor memory and never synchronise. They check their arguments before they
// write anything and throw std::invalid_argument, naming the argument, when one is wrong. An output may not
// overlap an input, another output or the workspace. Ids and counts may have any integer dtype.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>

#define MOESAIC_API __attribute__((visibility("default")))

namespace moesaic {

inline constexpr int kMaxRank = 16;
inline constexpr int kMaxExperts = 4096;
inline constexpr int kMaxTopK = 64;
inline constexpr int kMaxStreams = 8;
inline constexpr int kMaxSinkhornIterations = 1000;
inline constexpr int kMaxVocabulary = 1 << 21;

/// The `Opaque` types stand for any other element of that many bytes. Only `dispatch` accepts them.
enum class DType : std::uint8_t {
  Float32,
  Float16,
  BFloat16,
  Float64,
  Float8E4M3,
  Int8,
  UInt8,
  Int16,
  UInt16,
  Int32,
  UInt32,
  Int64,
  Bool,
  Opaque1,
  Opaque2,
  Opaque4,
  Opaque8,
  Opaque16,
};

/// How a router turns logits into scores.
enum class Score : std::uint8_t { Softmax, Sigmoid, SqrtSoftplus };

struct Device {
  enum class Kind : std::uint8_t { Cpu, Cuda };
  Kind kind = Kind::Cpu;
  int index = 0;

  static Device cpu() { return {}; }
  static Device cuda(int index = 0) { return {Kind::Cuda, index}; }
  bool operator==(const Device&) const = default;
};

/// The sizes or the strides of a tensor.
class MOESAIC_API Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(values.begin(), values.size()) {}
  Dims(const std::int64_t* values, std::size_t count);

  int rank() const { return rank_; }
  /// A negative axis counts from the end.
  std::int64_t operator[](int axis) const { return values_[axis < 0 ? rank_ + axis : axis]; }
  std::int64_t& operator[](int axis) { return values_[axis < 0 ? rank_ + axis : axis]; }
  const std::int64_t* data() const { return values_; }
  std::int64_t product() const;
  Dims without_last(int count = 1) const { return {values_, static_cast<std::size_t>(rank_ - count)}; }
  Dims followed_by(const Dims& more) const;
  bool operator==(const Dims& other) const;

 private:
  int rank_ = 0;
  std::int64_t values_[kMaxRank] = {};
};

/// A tensor that the caller owns. Strides count elements.
struct MOESAIC_API View {
  void* data = nullptr;
  DType dtype = DType::Float32;
  Device device;
  Dims shape;
  Dims strides;

  /// A view of row-major memory without gaps.
  static View dense(const void* data, DType dtype, const Dims& shape, Device device = {});
};

/// An option that is either one number or a tensor that broadcasts to one number per token.
struct PerToken {
  PerToken() = default;
  PerToken(double value) : scalar(value) {}
  PerToken(const View& values) : tensor(values) {}

  double scalar = 0;
  std::optional<View> tensor;
};

/// Where a result goes: into a view with the documented shape, dtype and strides (row-major unless stated),
/// or into memory that a callback provides once the layout is known. `{}` declines an optional result.
struct Output {
  using Allocate = void* (*)(void* state, const View& layout);

  Output() = default;
  Output(const View& destination) : view(destination) {}
  Output(Allocate callback, void* callback_state) : allocate(callback), state(callback_state) {}
  explicit operator bool() const { return view.has_value() || allocate != nullptr; }

  std::optional<View> view;
  Allocate allocate = nullptr;
  void* state = nullptr;
  /// Whether the memory goes on past the last element, to the end of the largest stride. If so, the
  /// quantizers also zero the padding of the last column of scales.
  bool padded = false;
};

/// Temporary memory on the context's device: one buffer (see `workspace_bytes`), or a callback that may be
/// asked several times. It must stay valid until the operation has run, and serve one operation at a time.
/// An operation that calls others shares it with them.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
  void* (*allocate)(void* state, std::size_t bytes) = nullptr;
  void* state = nullptr;
  /// When set, an operation only raises this number to the bytes it would need.
  std::size_t* measured = nullptr;
  /// Optional: told of each block from `allocate` once all the work that uses it has been queued.
  void (*release)(void* state, void* block) = nullptr;
};

struct MOESAIC_API Context {
  /// Calls `body(begin, end, state)` on ranges that tile [0, count), possibly from several threads.
  using Body = void (*)(std::int64_t begin, std::int64_t end, void* state);
  using ParallelFor = void (*)(std::int64_t count, Body body, void* state);

  Device device;
  void* stream = nullptr;  ///< A cudaStream_t.
  int threads = 1;
  ParallelFor parallel_for = nullptr;
  Workspace workspace;

  /// Runs on OpenMP's threads; 0 takes as many as OpenMP would.
  static Context cpu(int threads = 0);
  static Context cuda(int index = 0, void* stream = nullptr);
};

/// The size of workspace that the operations called by `calls` need. They check their arguments but do not
/// run.
///
///     auto run = [&](const Context& c) { mhc_pre(c, residual, weights, {}, outputs); };
///     std::vector<char> buffer(workspace_bytes(context, run));
///     context.workspace = {buffer.data(), buffer.size()};
///     run(context);
MOESAIC_API std::size_t workspace_bytes(Context context, const std::function<void(const Context&)>& calls);

/// "avx512", "avx2" or "baseline": the best that this CPU has, or the one that MOESAIC_CPU_ISA names.
MOESAIC_API const char* cpu_instruction_set();

/// Why CUDA cannot be used, or an empty string when it can.
MOESAIC_API std::string cuda_unavailable_reason();

}  // namespace moesaic
