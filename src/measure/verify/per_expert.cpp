#include "measure/verify/per_expert.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "core/arena.hpp"
#include "core/text.hpp"
#include "dispatch/dispatch.hpp"
#include "kernels/packed_layout.cuh"

namespace matmill::measure {
namespace {

void advance(View& view, int64_t batch, int64_t row) {
  const int64_t bytes = element_offset(view, batch, row, 0) * bits_of(view.type) / 8;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a workspace that is only being measured has a null base
  view.data = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(view.data) + bytes);
}

/// Some rows of one batch. Rows other than all of them need a tensor whose scales cover one row or all rows.
Tensor slice(Tensor tensor, int64_t batch, int64_t first_row, int64_t rows) {
  if (tensor.packed) {
    tensor.values.data = static_cast<std::byte*>(tensor.values.data) + packed::slab_offset(tensor, batch, 0, 0);
  } else {
    advance(tensor.values, batch, first_row);
    if (tensor.encoding != Encoding::plain) advance(tensor.scales, batch, first_row * scale_block(tensor).rows);
    if (tensor.asymmetric) advance(tensor.zero_points, batch, first_row);
  }
  if (has_tensor_scale(tensor.encoding)) advance(tensor.tensor_scale, batch, 0);
  tensor.batches = 1;
  tensor.rows = rows;
  return tensor;
}

Problem dense_part(Problem problem, Segment segment) {
  const int64_t batch = problem.groups.grouping == Grouping::masked ? segment.expert : 0;
  problem.x = slice(problem.x, batch, segment.first_row, segment.rows);
  problem.out = slice(problem.out, batch, segment.first_row, segment.rows);
  problem.w = slice(problem.w, segment.expert, 0, problem.w.rows);
  if (problem.bias.data != nullptr) advance(problem.bias, segment.expert, 0);
  problem.groups = {};
  return problem;
}

/// Equal for parts that one candidate can serve.
std::array<std::uintptr_t, 8> likeness(const Problem& part) {
  const auto alignment = [](const View& view) {
    const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(view.data) | Arena::kAlignment;
    return address & ~(address - 1);
  };
  return {static_cast<std::uintptr_t>(part.x.rows),
          alignment(part.x.values),
          alignment(part.x.scales),
          alignment(part.w.values),
          alignment(part.w.scales),
          alignment(part.w.tensor_scale),
          alignment(part.out.values),
          alignment(part.bias)};
}

class PerExpert final : public Candidate {
 public:
  struct Call {
    Segment segment;
    std::shared_ptr<const Candidate> candidate;
  };

  PerExpert(Backend backend, std::vector<Call> calls) : backend_(backend), calls_(std::move(calls)) {
    for (const Call& call : calls_) workspace_bytes_ = std::max(workspace_bytes_, call.candidate->workspace_bytes());
  }

  [[nodiscard]] Backend backend() const override { return backend_; }
  [[nodiscard]] std::string config() const override { return "per expert, counts known to the host"; }
  [[nodiscard]] std::size_t workspace_bytes() const override { return workspace_bytes_; }

  void launch(const Problem& problem, const Context& context) const override {
    for (const Call& call : calls_) call.candidate->launch(dense_part(problem, call.segment), context);
  }

 private:
  Backend backend_;
  std::vector<Call> calls_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace

Offer offer_per_expert(Backend backend, const Problem& problem, const std::vector<Segment>& segments) {
  std::map<std::array<std::uintptr_t, 8>, std::shared_ptr<const Candidate>> known;
  std::vector<PerExpert::Call> calls;
  for (const Segment segment : segments) {
    const Problem part = dense_part(problem, segment);
    std::shared_ptr<const Candidate>& candidate = known[likeness(part)];
    if (!candidate) {
      const Offer offered = offer(backend, part, Breadth::default_only);
      if (offered.candidates.empty()) return {{}, text("per expert, at {} rows: {}", segment.rows, offered.refusal)};
      candidate = offered.candidates.front();
    }
    calls.push_back({segment, candidate});
  }
  return {{std::make_shared<PerExpert>(backend, std::move(calls))}, {}};
}

}  // namespace matmill::measure
