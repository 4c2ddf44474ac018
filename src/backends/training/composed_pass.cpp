#include "backends/training/composed_pass.hpp"

#include <algorithm>

namespace matmill::training {
namespace {

using Products = std::vector<std::shared_ptr<const BasicCandidate<SlotProduct>>>;

/// Runs a product that gathers nothing.
class Direct final : public BasicCandidate<SlotProduct> {
 public:
  explicit Direct(std::shared_ptr<const Candidate> product) : product_(std::move(product)) {}

  [[nodiscard]] Backend backend() const override { return product_->backend(); }
  [[nodiscard]] std::string config() const override { return product_->config(); }
  [[nodiscard]] std::size_t workspace_bytes() const override { return product_->workspace_bytes(); }
  [[nodiscard]] std::vector<KernelSpec> kernels() const override { return product_->kernels(); }
  void launch(const SlotProduct& slots, const Context& context) const override {
    product_->launch(slots.problem, context);
  }

 private:
  std::shared_ptr<const Candidate> product_;
};

GatheringOffer direct(const Offer& offered) {
  GatheringOffer result = {{}, offered.refusal};
  for (const auto& product : offered.candidates) result.candidates.push_back(std::make_shared<Direct>(product));
  return result;
}

/// A pass with more decodes its weights in pieces, and varying each of those would tell nothing.
constexpr std::size_t kMostVariedProducts = 4;

class ComposedPass final : public BasicCandidate<MoePassProblem> {
 public:
  ComposedPass(Backend otherwise, Gatherer gatherer, Products products, std::size_t plan_bytes,
               std::vector<KernelSpec> kernels)
      : backend_(products.empty() ? otherwise : products.front()->backend()),
        gatherer_(gatherer),
        products_(std::move(products)),
        plan_bytes_(plan_bytes),
        kernels_(std::move(kernels)) {
    for (const auto& product : products_) {
      scratch_bytes_ = std::max(scratch_bytes_, product->workspace_bytes());
      append(kernels_, product->kernels());
    }
  }

  [[nodiscard]] Backend backend() const override { return backend_; }
  [[nodiscard]] std::vector<KernelSpec> kernels() const override { return kernels_; }

  [[nodiscard]] std::string config() const override {
    std::string all;
    for (std::string previous; const auto& product : products_) {
      const bool is_foreign = product->backend() != backend_;
      const std::string own =
          is_foreign ? text("{} {}", name(product->backend()), product->config()) : product->config();
      if (own != previous || products_.size() <= kMostVariedProducts) all += (all.empty() ? "" : " | ") + own;
      previous = own;
    }
    return text("in steps ({})", all);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return backend_ == Backend::cpu ? 0 : plan_bytes_ + scratch_bytes_;
  }

  void launch(const MoePassProblem& problem, const Context& context) const override {
    StepMemory memory(problem.device, context, plan_bytes_);
    const std::vector<Stage> stages = plan_pass(problem, memory.arena(), gatherer_);
    const Context scratch = memory.rest(scratch_bytes_);
    for (auto candidate = products_.begin(); const Stage& stage : stages) {
      if (const auto* product = std::get_if<SlotProduct>(&stage)) {
        (*candidate++)->launch(*product, scratch);
      } else {
        training::launch(problem.device, stage, context.stream);
      }
    }
  }

 private:
  Backend backend_;
  Gatherer gatherer_;
  Products products_;
  std::size_t plan_bytes_;
  std::size_t scratch_bytes_ = 0;  ///< shared by the products, which run one after the other
  std::vector<KernelSpec> kernels_;
};

BasicOffer<MoePassProblem> compose(const MoePassProblem& problem, Backend otherwise, Gatherer gatherer,
                                   const OfferGathering& offer_product) {
  Arena arena;
  std::vector<Products> choices;
  Products defaults;
  std::vector<KernelSpec> kernels;
  for (const Stage& stage : plan_pass(problem, arena, gatherer)) {
    if (const auto* product = std::get_if<SlotProduct>(&stage)) {
      GatheringOffer offered = offer_product(*product);
      if (offered.candidates.empty()) return {{}, offered.refusal};
      defaults.push_back(offered.candidates.front());
      choices.push_back(std::move(offered.candidates));
    } else if (!problem.device.is_cpu()) {
      append(kernels, kernels_of(stage));
    }
  }
  BasicOffer<MoePassProblem> passes;
  const auto add = [&](const Products& products) {
    passes.candidates.push_back(std::make_shared<ComposedPass>(otherwise, gatherer, products, arena.used(), kernels));
  };
  add(defaults);
  for (std::size_t varied = 0; varied < choices.size() && choices.size() <= kMostVariedProducts; ++varied) {
    Products products = defaults;
    for (std::size_t i = 1; i < choices[varied].size(); ++i) {
      products[varied] = choices[varied][i];
      add(products);
    }
  }
  return passes;
}

}  // namespace

BasicOffer<MoePassProblem> offer_pass(const MoePassProblem& problem, Backend otherwise,
                                      const OfferProduct& offer_product) {
  return compose(problem, otherwise, Gatherer::step,
                 [&](const SlotProduct& product) { return direct(offer_product(product.problem)); });
}

BasicOffer<MoePassProblem> offer_gathering_pass(const MoePassProblem& problem, const OfferProduct& offer_product,
                                                const OfferGathering& offer_gathering) {
  bool gathers = false;
  const auto passes = compose(problem, Backend::automatic, Gatherer::product, [&](const SlotProduct& product) {
    gathers |= product.gathered != nullptr;
    return product.gathered != nullptr ? offer_gathering(product) : direct(offer_product(product.problem));
  });
  return gathers ? passes : BasicOffer<MoePassProblem>{};
}

}  // namespace matmill::training
