// From the words of a recording or a tuning file back to a case.
#pragma once

#include <functional>
#include <vector>

#include "measure/cases/case.hpp"
#include "tuning/signature.hpp"

namespace matmill::measure {

/// How popular each of so many experts is. Files hold no routing.
using Popularity = std::function<std::vector<std::int32_t>(std::int32_t experts)>;

/// Like signature_of(), but first refuses a case so large that the arithmetic on its strides could overflow.
tuning::Signature checked_signature(const Case& spec);

/// Like case_of(), but a layer has no routing yet.
Case unrouted_case_of(const tuning::Signature& signature, const Popularity& popularity);

/// Draws the routing of a layer that has none, and leaves any other case as it is.
void route(Case& spec, const Popularity& popularity);

/// A case whose problem has this signature. Throws invalid_argument if there is none.
Case case_of(const tuning::Signature& signature, const Popularity& popularity);

}  // namespace matmill::measure
