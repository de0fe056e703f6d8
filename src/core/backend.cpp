#include "core/backend.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace moesaic {
namespace {

constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};

Backend best_supported() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Backend::Baseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Backend::Avx512 : Backend::Avx2;
#else
  return Backend::Baseline;
#endif
}

Backend choose() {
  const Backend best = best_supported();
  const char* asked = std::getenv("MOESAIC_CPU_ISA");
  if (asked == nullptr || *asked == '\0') return best;
  std::string supported;
  for (int i = 0; i <= static_cast<int>(best); ++i) {
    if (std::string(asked) == kNames[i]) return static_cast<Backend>(i);
    supported += std::string(i == 0 ? "" : ", ") + kNames[i];
  }
  throw std::invalid_argument("MOESAIC_CPU_ISA must be one of " + supported + " on this CPU, got " + asked);
}

}  // namespace

Backend cpu_backend() {
  static const Backend chosen = choose();
  return chosen;
}

const char* cpu_instruction_set() { return kNames[static_cast<int>(cpu_backend())]; }

#ifndef MOESAIC_WITH_CUDA
std::string cuda_unavailable_reason() {
  return "moesaic was built without CUDA, because " MOESAIC_WHY_NO_CUDA;
}
#endif

}  // namespace moesaic
