// The fuzzer's targets, on seeded mutations of their seeds.
#include <gtest/gtest.h>

#include <algorithm>

#include "fuzz/targets.hpp"
#include "measure/cases/dice.hpp"

namespace matmill::fuzz {
namespace {

constexpr int kRounds = 1000;

void mutate_text(std::string& input, measure::Dice& dice) {
  const auto at = static_cast<std::size_t>(dice.between(0, std::ssize(input)));
  const std::size_t number = std::min(input.find_first_of("0123456789", at), input.size());
  const std::size_t digits = input.find_first_not_of("0123456789", number) - number;
  switch (dice.between(0, 7)) {
    case 0: input.resize(at); break;
    case 1: input.erase(at, dice.between(1, 12)); break;
    case 2: input.insert(dice.between(0, std::ssize(input)), input.substr(at, dice.between(1, 24))); break;
    case 3: input.replace(at, 1, 1, static_cast<char>(dice.between(0, 255))); break;
    case 4: input.insert(at, dice.pick({" ", "\r\n", ",", "\"", "[", "{", "-", "\xEF\xBB\xBF"})); break;
    case 5: input.replace(number, digits, std::to_string(dice.between(0, 130))); break;
    default:
      input.replace(number, digits,
                    dice.pick({"0", "-1", "1.5", "null", "65536", "2147483647", "2147483648", "1e308",
                               "281474976710656", "9223372036854775807", "18446744073709551616"}));
  }
}

/// Each byte is a choice, and only the highest values choose a fault.
void mutate_choices(std::string& input, measure::Dice& dice) {
  for (const int64_t last : {std::ssize(input) - 2, int64_t{40}, int64_t{8}}) {
    const int64_t at = dice.between(0, last);
    input[at] = static_cast<char>(dice.between(last > 8 && dice.one_in(2) ? 248 : 0, 255));
    input[at + 1] = static_cast<char>(dice.between(0, 247));
  }
}

void expect_properties(const Target& target) {
  for (const std::string& seed : target.seeds) EXPECT_NO_THROW(target.run(seed)) << seed;
  measure::Dice dice(0);
  int accepted = 0;
  for (int round = 0; round < kRounds; ++round) {
    std::string input = target.seeds[round % target.seeds.size()];
    for (int64_t edits = dice.between(1, 2); edits > 0; --edits) {
      (target.name == "c_abi" ? mutate_choices : mutate_text)(input, dice);
    }
    try {
      accepted += accepts(target, input) ? 1 : 0;
    } catch (const std::exception& error) {
      FAIL() << error.what() << " for " << testing::PrintToString(input);
    }
  }
  EXPECT_GT(accepted, 0);
  EXPECT_LT(accepted, kRounds);
}

TEST(Fuzz, MutatedInputIsAcceptedWithItsPropertiesOrRefusedWithAReason) {
  for (const Target& target : targets()) {
    SCOPED_TRACE(target.name);
    expect_properties(target);
  }
}

}  // namespace
}  // namespace matmill::fuzz
