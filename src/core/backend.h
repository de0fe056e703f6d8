// A task is a struct that holds one kernel's checked arguments and declares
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

template <class Task>
void run_task(const Context& context, const Task& task) {
#ifdef MOESAIC_WITH_CUDA
  if (context.device.kind == Device::Kind::Cuda) return task.template run<Backend::Cuda>(context);
#endif
#ifdef __x86_64__
  if (cpu_backend() == Backend::Avx512) return task.template run<Backend::Avx512>(context);
  if (cpu_backend() == Backend::Avx2) return task.template run<Backend::Avx2>(context);
#endif
  task.template run<Backend::Baseline>(context);
}

}  // namespace moesaic
