#pragma once

#include "measure/verify/workload.hpp"

namespace matmill::measure {

/// Each product reads the output of the one before, and is judged on the input that it really had.
std::unique_ptr<Workload> make_chain_workload(const Case& spec, Memory& memory, int weight_copies);

}  // namespace matmill::measure
