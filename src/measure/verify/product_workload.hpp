#pragma once

#include "measure/verify/reference.hpp"
#include "measure/verify/workload.hpp"

namespace matmill::measure {

/// A product's weights, filled, for as long as the following cases would make the same ones. Needs a DeviceScope.
class KeptWeights {
 public:
  KeptWeights(Device device, const Case& spec, int copies);

  [[nodiscard]] bool serve(const Case& spec, int copies) const;
  [[nodiscard]] const Weights& weights() const { return weights_; }

 private:
  Case spec_;
  int copies_;
  Memory memory_;
  Weights weights_;
};

/// A dense, batched or grouped product, or the gradient of a grouped product's weights.
class ProductWorkload final : public Workload {
 public:
  /// Makes its own weights unless it is given `filled` ones, which must outlive it.
  ProductWorkload(const Case& spec, Memory& memory, int weight_copies = 1, const Weights* filled = nullptr);

  [[nodiscard]] Lineup lineup(Backend backend, Breadth breadth) const override;
  [[nodiscard]] std::vector<KernelSpec> kernels() const override;
  void prepare() override;
  Verdict verify() override { return verify_after(1); }
  Verdict verify_after(int calls) override;

  /// Calls then read x there, in the case's layout. Call follow_x() before each verdict.
  void borrow_x(void* data);
  /// Makes the reference that of the borrowed x as it is now.
  void follow_x();

  [[nodiscard]] const Problem& problem() const { return problems_.front(); }
  [[nodiscard]] kernels::ReferenceOperands reference_operands() const;
  [[nodiscard]] std::vector<kernels::RowRun> row_runs() const;

 private:
  void complete_x();
  void poison_unused_tokens() const;
  void place_addend() const;

  const Case& spec_;
  Memory& memory_;
  Operand x_;
  Tensor multiplied_x_;  ///< as the reference reads it
  bool fills_w_;
  Weights w_;
  std::optional<Operand> bias_;
  std::optional<Operand> addend_;  ///< what the output holds before a call that accumulates
  GuardedOutput out_;
  std::vector<Problem> problems_;
  kernels::Expected expected_{};  ///< the sums
  kernels::Expected finished_{};  ///< what the epilogue makes of them, if there is one
  const kernels::RowState* row_states_ = nullptr;
};

}  // namespace matmill::measure
