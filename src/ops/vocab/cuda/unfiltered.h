#pragma once

#include "ops/vocab/problem.h"

namespace moesaic {

// These run a plan of LogProbsPlan::Kernel::Unfiltered.
void launch_unfiltered(const Context& context, const LogProbsProblem& problem, const LogProbsPlan& plan);
void launch_unfiltered(const Context& context, const SampleProblem& problem, const LogProbsPlan& plan);

}  // namespace moesaic
