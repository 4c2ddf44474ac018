#pragma once

#include "measure/verify/layer_workload.hpp"

namespace matmill::measure {

/// A layer's forward or backward pass in training. The backward pass gets random values for what was kept.
class PassWorkload final : public LayerWorkload {
 public:
  PassWorkload(const Case& spec, Memory& memory, int weight_copies = 1);

  [[nodiscard]] Lineup lineup(Backend backend, Breadth breadth) const override;
  [[nodiscard]] std::vector<KernelSpec> kernels() const override;
  void prepare() override;
  Verdict verify() override;

  [[nodiscard]] const MoePassProblem& pass() const { return passes_.front(); }

 private:
  class Backward;

  struct Result {
    View MoeGradients::*gradient;  ///< null for the kept values
    std::string_view name;
    GuardedOutput output;
    kernels::Expected expected{};  ///< a gradient's radii are its whole allowance
  };

  std::optional<Operand> of_out_;
  std::optional<Operand> kept_;
  std::vector<Result> results_;
  const kernels::RowState* kept_rows_ = nullptr;
  std::vector<MoePassProblem> passes_;
};

}  // namespace matmill::measure
