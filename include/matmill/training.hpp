// The two passes that train a mixture-of-experts layer. What matmill.hpp says of its calls holds for these too. The
// same inputs give the same bits on every run.
#pragma once

#include "matmill/matmill.hpp"

namespace matmill {

enum class Pass : std::int32_t { forward, backward };

/// Where a backward pass writes. Each is f32, f16 or bf16 and shaped like the input of its name; one that is null is
/// not computed. An expert without rows and a skipped choice get zeros.
struct MoeGradients {
  View x{};
  View topk_weights{};
  View w_gate_up{};
  View w_down{};
  View gate_up_bias{};  ///< a row for each expert, by batch_stride
  View down_bias{};
};

/// The forward pass writes `out` as moe() does, except that the first product is rounded to x's type before the
/// activation, and kept. The backward pass takes the same inputs, and reads the gradient of the output, in x's type,
/// from `out`. Weights in act-order are not supported.
///
/// fp8_block weights with quantize_activations train by DeepSeek-V3's recipe: every product is in E4M3, with powers of
/// two for scales. Their backward pass is fast only if they are stored transposed: see quantize_both_ways() and
/// transposed(). It decodes any other quantized weights to x's type, a few experts at a time.
struct MoePassProblem : MoeProblem {
  Pass pass = Pass::forward;
  /// What the forward pass keeps for the backward pass: [tokens * top_k, rows of w_gate_up], of x's type. Its rows are
  /// sorted by expert and then by token and choice; as many as there are skipped choices stay unused at the end.
  View kept{};
  MoeGradients gradients{};  ///< of a backward pass
};

MATMILL_API std::size_t workspace_bytes(const MoePassProblem& problem);
MATMILL_API void moe_pass(const MoePassProblem& problem, const Context& context = {});
MATMILL_API Explanation explain(const MoePassProblem& problem);
/// For x's number of rows alone.
MATMILL_API void warm(const MoePassProblem& problem);

}  // namespace matmill
