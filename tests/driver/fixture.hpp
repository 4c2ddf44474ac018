// What the tests on the fake driver share.
#pragma once

#include <gmock/gmock.h>

#include <cstdlib>
#include <functional>
#include <iostream>
#include <set>

#include "driver/fake/cuda.hpp"
#include "matmill/matmill.hpp"
#include "support/command.hpp"

namespace matmill {

constexpr Device kCard = Device::cuda();

inline const std::string kCheck = "check --device cuda --shape 16x256x512 --format fp8-block --defaults-only";
inline const std::string kBench = std::string("bench --device cuda --shape 16x256x512 --format int4") + cli::kBriefly;

/// Every test keeps the rules and gives back all that it took.
inline void expect_clean_record() {
  const std::vector<std::string> broken = fake::take_broken_rules();
  EXPECT_THAT(std::set(broken.begin(), broken.end()), testing::IsEmpty());
  EXPECT_EQ(fake::live_objects(), 0);
}

class FakeDriver : public testing::Test {
 protected:
  void TearDown() override {
    fake::planted_failure() = {};
    fake::machine() = {};
    fake::take_launches();
    expect_clean_record();
  }
};

inline std::set<std::string> launched_kernels() {
  std::set<std::string> names;
  for (const fake::Launch& launch : fake::take_launches()) names.insert(launch.kernel);
  return names;
}

/// Libraries and kernels are loaded once, so what concerns their loading needs a process of its own. That ends with
/// what `body` returns, unless an expectation failed there.
inline void expect_in_new_process(const std::function<int()>& body, int status, const std::string& error_pattern) {
  const auto run = [&] {
    const int result = body();
    expect_clean_record();
    const testing::TestResult& record = *testing::UnitTest::GetInstance()->current_test_info()->result();
    for (int i = 0; i < record.total_part_count(); ++i) std::cerr << record.GetTestPartResult(i);
    std::_Exit(record.Failed() ? 99 : result);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(status), error_pattern);
}

}  // namespace matmill
