// The hyper-connection kernels that are steps of a larger call. Each is in a file of its own.
#pragma once

#include "ops/mhc/problem.h"

namespace moesaic {

template <>
void MhcPostProblem::run<Backend::Cuda>(const Context& context) const;

namespace gpu {

void launch_mma_projection(const Context& context, const MhcPreProblem& problem);
void launch_tf32_projection(const Context& context, const MhcPreProblem& problem);
void launch_collapse(const Context& context, const MhcPreProblem& problem);
void launch_single_pass(const Context& context, const MhcPreProblem& problem);

void launch_mma_dgrad_wgrad(const Context& context, const MhcPreBackwardProblem& problem);
void launch_tf32_dgrad_wgrad(const Context& context, const MhcPreBackwardProblem& problem);

}  // namespace gpu
}  // namespace moesaic
