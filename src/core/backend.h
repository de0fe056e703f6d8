// A problem is a struct that holds an operation's checked arguments, with its plan, and declares
//
//     template <Backend> void run(const Context&) const;
//
// A file under cuda/ defines `run<Backend::Cuda>`. A file under cpu/ is compiled once per instruction set and
// defines `run<cpu::kBackend>`.
#pragma once

#include "core/portable.h"
#include "moesaic/core.h"

namespace moesaic {

enum class Backend : uint8_t { Baseline, Avx2, Avx512, Cuda };

Backend cpu_backend();

template <class Problem>
void run_on_cpu(const Context& context, const Problem& problem) {
#ifdef __x86_64__
  if (cpu_backend() == Backend::Avx512) return problem.template run<Backend::Avx512>(context);
  if (cpu_backend() == Backend::Avx2) return problem.template run<Backend::Avx2>(context);
#endif
  problem.template run<Backend::Baseline>(context);
}

template <class Problem>
void run_on_backend(const Context& context, const Problem& problem) {
#ifdef MOESAIC_WITH_CUDA
  if (context.device.kind == Device::Kind::Cuda) return problem.template run<Backend::Cuda>(context);
#endif
  run_on_cpu(context, problem);
}

}  // namespace moesaic
