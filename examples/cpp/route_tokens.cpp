// Runs a whole mixture-of-experts layer, and then sends tokens to their experts and back. It does both on the
// CPU and, if there is one, on a GPU.
#include <moesaic/experts.h>
#include <moesaic/gemm.h>
#include <moesaic/norm.h>
#include <moesaic/routing.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace {

using moesaic::Context;
using moesaic::Device;
using moesaic::Dims;
using moesaic::DType;
using moesaic::View;

constexpr int kTokens = 1000;
constexpr int kHidden = 64;
constexpr int kIntermediate = 32;
constexpr int kExperts = 8;
constexpr int kTopK = 2;

// moesaic owns no memory, so its caller brings these three.
struct Memory {
  void* (*allocate)(std::size_t bytes);
  void (*release)(void* data);
  void (*copy)(void* to, const void* from, std::size_t bytes);
};

constexpr Memory kHostMemory{
    [](std::size_t bytes) { return ::operator new(bytes); },
    [](void* data) { ::operator delete(data); },
    [](void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); },
};

#ifdef WITH_CUDA
void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

constexpr Memory kCudaMemory{
    [](std::size_t bytes) {
      void* data = nullptr;
      check(cudaMalloc(&data, bytes));
      return data;
    },
    [](void* data) { cudaFree(data); },
    [](void* to, const void* from, std::size_t bytes) {
      check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
    },
};
#endif

// Tensors of four-byte elements on one device, freed together.
class Arena {
 public:
  Arena(Device device, const Memory& memory) : device_(device), memory_(memory) {}

  void* bytes(std::size_t count) {
    return blocks_.emplace_back(memory_.allocate(count), memory_.release).get();
  }

  View empty(DType dtype, const Dims& shape) {
    return View::dense(bytes(shape.product() * sizeof(float)), dtype, shape, device_);
  }

  View random(const Dims& shape) {
    std::vector<float> values(shape.product());
    std::ranges::generate(values, [&] { return normal_(generator_); });
    const View view = empty(DType::Float32, shape);
    memory_.copy(view.data, values.data(), values.size() * sizeof(float));
    return view;
  }

  template <typename T>
  std::vector<T> read(const View& view) const {
    std::vector<T> values(view.shape.product());
    memory_.copy(values.data(), view.data, values.size() * sizeof(T));
    return values;
  }

 private:
  Device device_;
  Memory memory_;
  std::vector<std::unique_ptr<void, void (*)(void*)>> blocks_;
  std::mt19937 generator_;
  std::normal_distribution<float> normal_;
};

// Gives the context the workspace that `calls` need, and runs them.
void run(Context context, Arena& arena, const std::function<void(const Context&)>& calls) {
  const std::size_t workspace = moesaic::workspace_bytes(context, calls);
  context.workspace = {arena.bytes(workspace), workspace};
  calls(context);
}

// Norm, gate, router and experts. A token must get the same bits alone as in the batch.
bool whole_layer(const Context& context, const Memory& memory) {
  Arena arena(context.device, memory);
  const View x = arena.random({kTokens, kHidden});
  const View norm_weight = arena.random({kHidden});
  const View gate = arena.random({kExperts, kHidden});
  const moesaic::ExpertParameters parameters{arena.random({kExperts, 2 * kIntermediate, kHidden}),
                                             arena.random({kExperts, kHidden, kIntermediate})};

  const auto first_tokens = [&](int tokens) {
    const View input = View::dense(x.data, x.dtype, {tokens, kHidden}, context.device);
    const View normed = arena.empty(DType::Float32, {tokens, kHidden});
    const View logits = arena.empty(DType::Float32, {tokens, kExperts});
    const View weights = arena.empty(DType::Float32, {tokens, kTopK});
    const View ids = arena.empty(DType::Int32, {tokens, kTopK});
    const View y = arena.empty(DType::Float32, {tokens, kHidden});
    run(context, arena, [&](const Context& c) {
      moesaic::rms_norm(c, input, norm_weight, {}, normed);
      moesaic::linear(c, normed, gate, /*bias=*/{}, DType::Float32, logits);
      moesaic::route(c, logits, kTopK, {}, weights, ids);
      moesaic::experts(c, normed, ids, weights, parameters, y);
    });
    return arena.read<float>(y);
  };
  const std::vector<float> alone = first_tokens(1);
  const bool same = std::equal(alone.begin(), alone.end(), first_tokens(kTokens).begin());
  std::printf("layer: token 0 begins with %g; alone and among %d its bits are %s\n", alone[0], kTokens,
              same ? "the same" : "DIFFERENT");
  return same;
}

// The experts here do nothing and each token's weights sum to 1, so the tokens must come back unchanged.
bool round_trip(const char* name, const Context& context, const Memory& memory) {
  Arena arena(context.device, memory);
  const std::int64_t row_count = moesaic::dispatch_rows(std::int64_t{kTokens} * kTopK, kExperts);
  const View x = arena.random({kTokens, kHidden});
  const View logits = arena.random({kTokens, kExperts});
  const View weights = arena.empty(DType::Float32, {kTokens, kTopK});
  const View ids = arena.empty(DType::Int32, {kTokens, kTopK});
  const View counts = arena.empty(DType::Int32, {kExperts});
  const View offsets = arena.empty(DType::Int32, {kExperts + 1});
  const View slots = arena.empty(DType::Int32, {kTokens, kTopK});
  const View picks = arena.empty(DType::Int32, {row_count});
  const View rows = arena.empty(DType::Float32, {row_count, kHidden});
  const View y = arena.empty(DType::Float32, {kTokens, kHidden});

  run(context, arena, [&](const Context& c) {
    moesaic::route(c, logits, kTopK, {.score = moesaic::Score::Sigmoid}, weights, ids);
    moesaic::plan_dispatch(c, ids, kExperts, /*align=*/1, {counts, offsets, slots, picks});
    moesaic::dispatch(c, x, slots, picks, rows);
    moesaic::combine(c, rows, weights, slots, picks, y);
  });

  std::printf("%s: tokens per expert:", name);
  for (const int count : arena.read<int>(counts)) std::printf(" %d", count);
  const bool unchanged = std::ranges::equal(arena.read<float>(x), arena.read<float>(y),
                                            [](float a, float b) { return std::abs(a - b) < 1e-5f; });
  std::printf("; the tokens came back %s\n", unchanged ? "unchanged" : "WRONG");
  return unchanged;
}

bool run_both(const char* name, const Context& context, const Memory& memory) {
  return whole_layer(context, memory) && round_trip(name, context, memory);
}

bool run_on_gpu() {
  std::string reason = moesaic::cuda_unavailable_reason();
#ifdef WITH_CUDA
  if (reason.empty()) return run_both("cuda", Context::cuda(), kCudaMemory);
#else
  if (reason.empty()) reason = "this program was built without the CUDA toolkit";
#endif
  std::printf("cuda: skipped: %s\n", reason.c_str());
  return true;
}

}  // namespace

int main() try {
  const bool right = run_both(moesaic::cpu_instruction_set(), Context::cpu(), kHostMemory) && run_on_gpu();
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return EXIT_FAILURE;
}
