#pragma once

#include "ops/vocab/problem.h"

namespace moesaic {

// Runs a plan of LogProbsPlan::Kernel::Unfiltered.
void launch_unfiltered(const Context& context, const LogProbsProblem& problem, const LogProbsPlan& plan);

}  // namespace moesaic
