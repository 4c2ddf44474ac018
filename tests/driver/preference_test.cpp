// The rule that picks a back end, with invented back ends.
#include "dispatch/preference.hpp"

#include <gmock/gmock.h>

#include "backends/cases.hpp"
#include "backends/generic/generic.hpp"
#include "driver/fixture.hpp"

namespace matmill {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

Offer serves(const Problem& problem, const GpuInfo& /*gpu*/, Breadth /*breadth*/) { return generic::offer(problem); }
Offer refuses(const Problem& /*problem*/, const GpuInfo& /*gpu*/, Breadth /*breadth*/) { return {{}, "too odd"}; }

Offer must_not_be_asked(const Problem& /*problem*/, const GpuInfo& /*gpu*/, Breadth /*breadth*/) {
  ADD_FAILURE() << "a back end was asked needlessly";
  return {};
}

bool always(const Problem& /*problem*/, const GpuInfo& /*gpu*/) { return true; }

std::string reason_with(Service<Problem> hopper, Service<Problem> mma, Service<Problem> cublaslt,
                        Service<Problem> generic = {serves}) {
  const std::vector<Registration> entries = {
      {.backend = Backend::hopper, .products = hopper},
      {.backend = Backend::mma, .products = mma},
      {.backend = Backend::cublaslt, .products = cublaslt},
      {.backend = Backend::generic, .is_last_resort = true, .products = generic}};
  measure::Memory memory(kCard, measure::Memory::Kind::pretend);
  const measure::ProductWorkload workload(measure::dense_case(Format::bf16, 8, 64, 64), memory);
  return prefer(entries, workload.problem(), gpu_info(kCard)).reason;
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
  EXPECT_THAT(reason_with({refuses}, {refuses}, {refuses}),
              AllOf(StartsWith("generic is"), HasSubstr("hopper refused: too odd"), HasSubstr("mma refused: too odd")));
  EXPECT_THAT([] { reason_with({refuses}, {refuses}, {refuses}, {refuses}); },
              testing::ThrowsMessage<Error>(HasSubstr("generic refused: too odd")));
}

}  // namespace
}  // namespace matmill
