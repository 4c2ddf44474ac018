#include "backends/steps/staged_operands.hpp"

#include <optional>

#include "backends/steps/plain_kernel.hpp"
#include "backends/steps/step_tensor.hpp"
#include "core/problem.hpp"
#include "kernels/align_rows.cuh"
#include "kernels/staging.cuh"

namespace matmill::staged_operands {
namespace {

using kernels::AlignRows;
using kernels::StageOperands;

static_assert(AlignRows::kVector == kRowAlignment);

const PlainKernel<AlignRows>& row_kernel() {
  static const PlainKernel<AlignRows> instance("kernels/align_rows.cuh", "AlignRows");
  return instance;
}

const PlainKernel<StageOperands>& strided_kernel() {
  static const PlainKernel<StageOperands> instance("kernels/staging.cuh", "StageOperands");
  return instance;
}

/// Whether an operand that is contiguous along m or n stays so.
enum class Transposes { kept, undone };

bool is_kept_transposed(const Tensor& tensor, Transposes transposes) {
  return transposes == Transposes::kept && tensor.values.row_stride == 1 && tensor.values.col_stride != 1;
}

/// The tensor's values alone, in the lines that a copy would have.
Tensor lines_of(Tensor tensor, Transposes transposes) {
  tensor.encoding = Encoding::plain;
  return is_kept_transposed(tensor, transposes) ? transposed(tensor) : tensor;
}

bool needs_copy(const Tensor& operand, Transposes transposes) {
  // A packed weight has no rows, whatever its strides say, and 4-bit rows are only ever decoded.
  if (operand.packed || bits_of(operand.values.type) < 8 || is_empty(operand)) return false;
  const Tensor lines = lines_of(operand, transposes);
  const View& values = lines.values;
  const auto steps_well = [&](int64_t count, int64_t stride) {
    return count == 1 || (stride >= lines.cols && stride * bits_of(values.type) / 8 % kRowAlignment == 0);
  };
  return values.col_stride != 1 || !is_aligned(values.data, kRowAlignment) ||
         !steps_well(lines.rows, values.row_stride) || !steps_well(lines.batches, values.batch_stride);
}

std::size_t copy_bytes(const Tensor& lines) {
  const View values = with_aligned_rows(lines).values;
  return static_cast<std::size_t>(lines.batches * values.batch_stride * bits_of(values.type) / 8);
}

class Copy {
 public:
  /// Points `operand` at its copy.
  Copy(Tensor& operand, Transposes transposes, Arena& arena) : source_(lines_of(operand, transposes)) {
    target_ = with_aligned_rows(source_);
    target_.values.col_stride = 1;
    target_.values.data = arena.take(copy_bytes(source_));
    operand.values = (is_kept_transposed(operand, transposes) ? transposed(target_) : target_).values;
  }

  [[nodiscard]] const KernelSpec& kernel() const { return in_rows() ? row_kernel().spec() : strided_kernel().spec(); }

  void launch(Device device, void* stream) const {
    const View& from = source_.values;
    if (in_rows()) {
      const int64_t bytes = bits_of(from.type) / 8;
      const AlignRows::Params params = {.source = static_cast<const uint8_t*>(from.data),
                                        .batch_stride = from.batch_stride * bytes,
                                        .row_stride = from.row_stride * bytes,
                                        .target = static_cast<uint8_t*>(target_.values.data),
                                        .batches = source_.batches,
                                        .rows = source_.rows,
                                        .row_bytes = source_.cols * bytes};
      return row_kernel().launch(device, AlignRows::blocks(params), params, stream);
    }
    const kernels::PaddedCopy copy = {
        from,         source_.batches,          source_.rows, source_.cols, target_.values.data,
        source_.rows, target_.values.row_stride};
    const StageOperands::Params params = {{copy}, 1};
    strided_kernel().launch(device, StageOperands::blocks(params), params, stream);
  }

 private:
  [[nodiscard]] bool in_rows() const { return source_.values.col_stride == 1; }

  Tensor source_;
  Tensor target_;
};

struct Steps {
  Problem product;
  std::optional<Copy> x;
  std::optional<Copy> w;

  Steps(const Problem& problem, Arena& arena, Transposes transposes) : product(problem) {
    if (needs_copy(problem.x, transposes)) x.emplace(product.x, transposes, arena);
    if (needs_copy(problem.w, transposes)) w.emplace(product.w, transposes, arena);
    if (w) product.options.constant_weights = false;
  }

  void before(void* stream) const {
    if (x) x->launch(product.device, stream);
    if (w) w->launch(product.device, stream);
  }

  void after(void* /*stream*/) const {}

  [[nodiscard]] std::vector<KernelSpec> kernels() const {
    std::vector<KernelSpec> specs;
    if (x) specs.push_back(x->kernel());
    if (w) specs.push_back(w->kernel());
    return specs;
  }
};

}  // namespace

bool has_awkward_matrix(const Problem& problem) {
  return needs_copy(problem.x, Transposes::kept) || needs_copy(problem.w, Transposes::kept) ||
         needs_copy(problem.out, Transposes::kept);
}

Offer offer(const Problem& problem, const OfferProduct& offer_product) {
  for (const Transposes transposes : {Transposes::kept, Transposes::undone}) {
    const bool copies_x = needs_copy(problem.x, transposes);
    const bool copies_w = needs_copy(problem.w, transposes);
    if (!copies_x && !copies_w) continue;
    if (copies_w && copy_bytes(lines_of(problem.w, transposes)) > kMostWeightBytes) continue;
    const auto lay_out = [transposes](const Problem& call, Arena& arena) { return Steps(call, arena, transposes); };
    const char* copied = !copies_w ? "x" : copies_x ? "x and w" : "w";
    Offer offered = wrap(problem, lay_out, text("{} copied first", copied), offer_product);
    if (!offered.candidates.empty()) return offered;
  }
  return {};
}

std::vector<KernelSpec> default_kernels() { return {row_kernel().spec(), strided_kernel().spec()}; }

}  // namespace matmill::staged_operands
