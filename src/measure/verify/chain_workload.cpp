#include "measure/verify/chain_workload.hpp"

#include <algorithm>
#include <cmath>
#include <deque>

#include "core/text.hpp"
#include "dispatch/dispatch.hpp"
#include "measure/verify/product_workload.hpp"

namespace matmill::measure {
namespace {

struct Link {
  Link(Case product, Memory& memory, int copies)
      : spec(std::move(product)),
        weights(memory, spec, {1, spec.n, spec.k}, copies),
        workload(spec, memory, copies, &weights) {}

  Case spec;
  Weights weights;
  ProductWorkload workload;
};

/// The calls share a workspace, as those of one stream do.
Contender in_turn(Backend backend, const std::vector<Contender>& steps) {
  Contender whole;
  whole.backend = backend;
  whole.is_default = true;
  whole.chosen = std::ranges::all_of(steps, &Contender::chosen);
  for (const Contender& step : steps) {
    whole.is_default &= step.backend == backend;
    whole.config += text("{}{}{}", whole.config.empty() ? "" : " | ",
                         step.backend == backend ? "" : text("{}: ", name(step.backend)), step.config);
    whole.workspace_bytes = std::max(whole.workspace_bytes, step.workspace_bytes);
    std::ranges::copy(step.kernels, std::back_inserter(whole.kernels));
  }
  whole.call = [steps](int copy, const Context& context) {
    for (const Contender& step : steps) step.call(copy, context);
  };
  return whole;
}

class ChainWorkload final : public Workload {
 public:
  ChainWorkload(const Case& spec, Memory& memory, int copies) {
    for (const Case& product : links_of(spec)) {
      void* x = links_.empty() ? nullptr : links_.back().workload.problem().out.values.data;
      links_.emplace_back(product, memory, copies);
      if (x != nullptr) links_.back().workload.borrow_x(x);
    }
  }

  /// The back end's defaults throughout. The API's own picks may be of several, and go by that of the first product.
  [[nodiscard]] Lineup lineup(Backend backend, Breadth /*breadth*/) const override {
    Lineup lineup;
    std::vector<Contender> own;
    std::vector<Contender> picks;
    for (const Link& link : links_) {
      const Lineup offered = link.workload.lineup(backend, Breadth::default_only);
      if (offered.contenders.empty()) lineup.refusal = offered.refusal;
      if (!offered.contenders.empty()) own.push_back(offered.contenders.front());
      const Backend picked = choose(link.workload.problem())->candidate->backend();
      picks.push_back(link.workload.lineup(picked, Breadth::default_only).contenders.front());
    }
    if (own.size() == links_.size()) lineup.contenders.push_back(in_turn(backend, own));
    const Contender chosen = in_turn(backend, picks);
    if (picks.front().backend == backend && !chosen.is_default) lineup.contenders.push_back(chosen);
    return lineup;
  }

  [[nodiscard]] std::vector<KernelSpec> kernels() const override {
    std::vector<KernelSpec> specs;
    for (const Link& link : links_) std::ranges::move(link.workload.kernels(), std::back_inserter(specs));
    return specs;
  }

  /// With such weights the values stay near 1 from product to product.
  void prepare() override {
    for (Link& link : links_) {
      link.weights.fill({Data::normal, 3 * link.spec.seed + 1, 1 / std::sqrt(static_cast<float>(link.spec.k))});
      link.workload.prepare();
    }
  }

  Verdict verify() override {
    for (std::size_t i = 1; i < links_.size(); ++i) links_[i].workload.follow_x();
    Verdict whole;
    for (Link& link : links_) {
      const Verdict verdict = link.workload.verify();
      if (whole.ok() && !verdict.ok())
        whole.fault = text("in {}x{}x{}, {}", link.spec.m, link.spec.n, link.spec.k, verdict.fault);
      whole.relative_error = std::max(whole.relative_error, verdict.relative_error);
      whole.worst_share = std::max(whole.worst_share, verdict.worst_share);
      whole.checksum += verdict.checksum;
    }
    return whole;
  }

 private:
  std::deque<Link> links_;
};

}  // namespace

std::unique_ptr<Workload> make_chain_workload(const Case& spec, Memory& memory, int weight_copies) {
  return std::make_unique<ChainWorkload>(spec, memory, weight_copies);
}

}  // namespace matmill::measure
