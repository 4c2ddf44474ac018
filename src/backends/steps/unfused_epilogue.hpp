// An epilogue that a back end cannot fuse: its product goes to a float32 workspace, and one step finishes it.
#pragma once

#include <functional>
#include <vector>

#include "backends/candidate.hpp"

namespace matmill::unfused_epilogue {

/// `offer_product` asks a back end about the product without the epilogue. Each of its candidates becomes one here.
Offer offer(const Problem& problem, const std::function<Offer(const Problem&)>& offer_product);

std::vector<KernelSpec> default_kernels();

}  // namespace matmill::unfused_epilogue
