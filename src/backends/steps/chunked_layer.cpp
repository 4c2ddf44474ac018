#include "backends/steps/chunked_layer.hpp"

#include <algorithm>
#include <memory>
#include <utility>

#include "backends/steps/layer_plan.hpp"
#include "core/text.hpp"

namespace matmill::chunked_layer {
namespace {

/// The layer for `tokens` tokens, with each array of tokens at `move(its address, its bytes per token)`.
template <class Move>
MoeProblem chunk_of(MoeProblem layer, int64_t tokens, Move move) {
  layer.x.rows = layer.out.rows = tokens;
  for (View* view : {&layer.x.values, &layer.out.values, &layer.topk_ids, &layer.topk_weights}) {
    const auto step = static_cast<std::uintptr_t>(view->row_stride * bits_of(view->type) / 8);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): operands are null while a problem is only looked at
    view->data = reinterpret_cast<void*>(move(reinterpret_cast<std::uintptr_t>(view->data), step));
  }
  return layer;
}

class ChunkedLayer final : public MoeCandidate {
 public:
  ChunkedLayer(std::shared_ptr<const MoeCandidate> chunk, int64_t tokens) : chunk_(std::move(chunk)), tokens_(tokens) {}

  [[nodiscard]] Backend backend() const override { return chunk_->backend(); }
  [[nodiscard]] std::string config() const override { return text("{}; in chunks", chunk_->config()); }
  [[nodiscard]] std::size_t workspace_bytes() const override { return chunk_->workspace_bytes(); }
  [[nodiscard]] std::vector<KernelSpec> kernels() const override { return chunk_->kernels(); }

  /// The last chunk repeats a few tokens of the one before, so that one candidate serves all.
  void launch(const MoeProblem& layer, const Context& context) const override {
    for (int64_t done = 0; done < layer.x.rows; done += tokens_) {
      const int64_t first = std::min(done, layer.x.rows - tokens_);
      const auto advance = [first](std::uintptr_t address, std::uintptr_t step) { return address + first * step; };
      chunk_->launch(chunk_of(layer, tokens_, advance), context);
    }
  }

 private:
  std::shared_ptr<const MoeCandidate> chunk_;
  int64_t tokens_;
};

}  // namespace

MoeOffer offer(const MoeProblem& problem, const std::function<MoeOffer(const MoeProblem&)>& offer_layer) {
  const int64_t most_tokens = std::max<int64_t>(kMostSlots / std::max(problem.top_k, 1), 1);
  if (problem.x.rows <= most_tokens || scales_by_batch(problem)) return offer_layer(problem);
  const int64_t tokens = ceil_div(problem.x.rows, ceil_div(problem.x.rows, most_tokens));
  // These addresses are no better aligned than any chunk's.
  MoeOffer offered = offer_layer(chunk_of(problem, tokens, std::bit_or{}));
  for (auto& candidate : offered.candidates) candidate = std::make_shared<ChunkedLayer>(candidate, tokens);
  return offered;
}

}  // namespace matmill::chunked_layer
