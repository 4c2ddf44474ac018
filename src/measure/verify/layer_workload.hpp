#pragma once

#include "kernels/measure/reference.cuh"
#include "measure/verify/workload.hpp"

namespace matmill::measure {

struct Slots {
  std::vector<kernels::RowRun> runs;
  std::vector<kernels::Slot> slots;
  std::vector<int32_t> tokens;
  std::vector<kernels::WeightedSlot> choices;
};

/// In the order of their pairs. The weights go to the slots if `on_input`, or else to the choices.
Slots sort_into_slots(const Case& spec, const std::vector<float>& weights, bool on_input);

/// A whole mixture-of-experts layer.
class LayerWorkload : public Workload {
 public:
  LayerWorkload(const Case& spec, Memory& memory, int weight_copies = 1);

  [[nodiscard]] Lineup lineup(Backend backend, Breadth breadth) const override;
  [[nodiscard]] std::vector<KernelSpec> kernels() const override;
  void prepare() override;
  Verdict verify() override;

  [[nodiscard]] const MoeProblem& problem() const { return problems_.front(); }

 protected:
  /// Of the first product's input, or the second's.
  [[nodiscard]] InputQuantization quantization(int product) const;
  [[nodiscard]] Tensor unquantized_input() const;
  [[nodiscard]] Tensor unquantized_intermediate() const;
  /// What a product makes of its input.
  [[nodiscard]] Tensor multiplied(Memory& memory, const Tensor& plain, int product) const;
  [[nodiscard]] Bound bound_at(int64_t depth) const;
  void fill_inputs() const;
  /// Both leave the first product's sums, for each slot, in `gate_up`.
  void prepare_forward(const kernels::Expected& gate_up);
  void compute_reference(const kernels::Expected& gate_up) const;

  const Case& spec_;
  Memory& memory_;
  Operand x_;
  Weights gate_up_;
  Weights down_;
  std::optional<Operand> gate_up_bias_;
  std::optional<Operand> down_bias_;
  GuardedOutput out_;
  std::vector<float> topk_weights_;
  std::vector<MoeProblem> problems_;
  kernels::Expected expected_{};
};

}  // namespace matmill::measure
