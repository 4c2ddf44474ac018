// What a case costs in arithmetic, traffic and memory. Reals, because a user's shape may overflow any integer.
#pragma once

#include "measure/cases/case.hpp"

namespace matmill::measure {

double flops(const Case& spec);

/// Each input read once and the output written once; the weights of experts without rows do not count.
double traffic_bytes(const Case& spec);

/// How many copies of the weight to rotate through, so that none is found in L2.
int weight_copies(const Case& spec);

/// An upper estimate of the operands, the reference and the temporaries.
double memory_bytes(const Case& spec, int weight_copies);

}  // namespace matmill::measure
