// The rule that picks a back end, with invented back ends.
#include "dispatch/preference.hpp"

#include <gmock/gmock.h>

#include "backends/cases.hpp"
#include "backends/generic/generic.hpp"
#include "backends/hopper/hopper.hpp"
#include "driver/fixture.hpp"

namespace matmill {
namespace {

using measure::Case;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

Offer serves(const Problem& problem, const GpuInfo& /*gpu*/, Breadth /*breadth*/) { return generic::offer(problem); }
Offer refuses(const Problem& /*problem*/, const GpuInfo& /*gpu*/, Breadth /*breadth*/) { return {{}, "too odd"}; }

Offer must_not_be_asked(const Problem& /*problem*/, const GpuInfo& /*gpu*/, Breadth /*breadth*/) {
  ADD_FAILURE() << "a back end was asked needlessly";
  return {};
}

template <class P>
bool always(const P& /*problem*/, const GpuInfo& /*gpu*/) {
  return true;
}

template <class Workload = measure::ProductWorkload>
auto choice_among(const std::vector<Registration>& entries, const Case& spec) {
  measure::Memory memory(kCard, measure::Memory::Kind::pretend);
  return prefer(entries, Workload(spec, memory).problem(), gpu_info(kCard));
}

std::string reason_with(Service<Problem> hopper, Service<Problem> mma, Service<Problem> cublaslt,
                        Service<Problem> generic = {serves}) {
  return choice_among({{.backend = Backend::hopper, .products = hopper},
                       {.backend = Backend::mma, .products = mma},
                       {.backend = Backend::cublaslt, .products = cublaslt},
                       {.backend = Backend::generic, .is_last_resort = true, .products = generic}},
                      measure::dense_case(Format::bf16, 8, 64, 64))
      .reason;
}

TEST(Preference, TheFirstThatServesWinsWithoutLoadingTheOthers) {
  EXPECT_EQ(reason_with({serves}, {must_not_be_asked}, {must_not_be_asked}),
            "hopper is the fastest back end that serves it");
}

TEST(Preference, ALoserGivesWayToAnyLaterBackEndButALoserOrALastResort) {
  EXPECT_EQ(reason_with({serves, always}, {must_not_be_asked, always}, {serves}),
            "cublaslt is expected to be faster than hopper");
  EXPECT_EQ(reason_with({serves, always}, {refuses}, {serves}),
            "cublaslt is expected to be faster than hopper; mma refused: too odd");
  EXPECT_EQ(reason_with({serves, always}, {serves, always}, {refuses}, {must_not_be_asked}),
            "hopper is the fastest back end that serves it; cublaslt refused: too odd");
}

TEST(Preference, TheReasonNamesEveryFasterBackEndThatRefused) {
  EXPECT_THAT(reason_with({refuses}, {serves, nullptr, always}, {refuses}),
              AllOf(StartsWith("generic is"), HasSubstr("hopper refused: too odd"),
                    HasSubstr("mma refused: its own kernels for such a problem have not yet run on a GPU")));
  EXPECT_THAT([] { reason_with({refuses}, {refuses}, {refuses}, {refuses}); },
              testing::ThrowsMessage<Error>(HasSubstr("generic refused: too odd")));
}

TEST(Preference, AnUntriedLayoutIsCopiedToOneThatHasRun) {
  Registration hopper = registration_of(Backend::hopper);
  hopper.products = {hopper::offer, nullptr,
                     [](const Problem& p, const GpuInfo&) { return p.w.values.col_stride != 1; }};
  Case spec = measure::dense_case(Format::bf16, 512, 512, 512);
  EXPECT_THAT(choice_among({hopper}, spec).candidate->config(), Not(HasSubstr("copied")));
  spec.w.transposed = true;
  EXPECT_THAT(choice_among({hopper}, spec).candidate->config(), HasSubstr("w copied first"));
  EXPECT_THAT(choice_among({hopper}, spec).reason, HasSubstr("hopper takes a detour: its own kernels"));
}

TEST(Preference, UntriedKernelsAreNotReachedThroughStepsOrLayers) {
  Registration hopper = registration_of(Backend::hopper);
  hopper.products.is_untried = always;
  hopper.layers = {hopper::offer, nullptr, always};
  const std::vector entries = {hopper, registration_of(Backend::generic)};
  const auto passes_over = AllOf(StartsWith("generic is"), HasSubstr("have not yet run"));
  for (const int64_t m : {1, 300}) {
    Case spec = measure::dense_case(Format::fp8_block, m, 512, 512);
    spec.quantizes_x = true;
    EXPECT_THAT(choice_among(entries, spec).reason, passes_over);
    spec.epilogue.activation = Activation::gelu;
    spec.w.offset = 1;
    EXPECT_THAT(choice_among(entries, spec).reason, passes_over);
    const Case layer = measure::layer_case(Format::int4, 8, 512, 256, measure::random_routing(m, 2, 8, 1));
    EXPECT_THAT(choice_among<measure::LayerWorkload>(entries, layer).reason, passes_over);
  }
}

}  // namespace
}  // namespace matmill
