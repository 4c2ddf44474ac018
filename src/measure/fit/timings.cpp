#include "measure/fit/timings.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <utility>

#include "core/parse.hpp"
#include "core/text.hpp"
#include "core/text_file.hpp"
#include "measure/verify/product_workload.hpp"

namespace matmill::measure {
namespace {

using kernels::Finish;

constexpr std::string_view kMark = "matmill-timings";
constexpr std::string_view kVersion = "1";
constexpr SizeLimit kFileLimit = {4 << 20, "4 MiB, the limit for timings"};
constexpr auto kUses = std::to_array<std::string_view>({"fit", "test", "keep"});
constexpr std::array kFinishes = {Finish::direct, Finish::gated, Finish::rows};
constexpr auto kFinishNames = std::to_array<std::string_view>({"direct", "gated", "rows"});
constexpr int kMostSize = 1 << 20;
constexpr int kMostBatches = 64;
constexpr std::size_t kMostWords = 256;
constexpr double kLeastUs = 0.01;
constexpr double kMostUs = 1e8;

/// A row does not record its layouts. These suites have only the canonical one.
constexpr auto kPlainSuites = std::to_array<std::string_view>({"broad", "sweep", "shape", "decode", "prefill", "fp4"});
/// Those whose speed the manual states.
constexpr auto kKeptSuites = std::span(kPlainSuites).last<3>();

struct Card {
  std::string name;
  int sm_count = 0;
  int memory_gbps = kH100MemoryGbps;

  bool operator==(const Card&) const = default;
};

Card parse_card(const std::string& name, std::string_view sms, std::string_view memory_gbps) {
  // The name goes into a line of these files, and into a comment in C++.
  const auto is_plain = [](unsigned char c) { return c >= ' ' && c <= '~' && c != '#' && c != '\\'; };
  require(std::ranges::all_of(name, is_plain) && !normalized(name).empty(), "'{}' is not the name of a card", name);
  return {name, parse_size("the count of SMs (device.sms)", sms, 2, 1024),
          parse_size("the memory's rate (device.memory_gbps)", memory_gbps, 1, 100000)};
}

TimedCase untimed_case(const Card& card, Format format, int64_t m, int64_t n, int64_t k) {
  Memory memory(Device::cpu(), Memory::Kind::pretend);
  const ProductWorkload workload(dense_case(format, 128, 128, 128), memory);
  const std::string refusal = hopper::refusal(workload.problem());
  require(refusal.empty(), "{} has no Hopper kernel: {}", name(format), refusal);
  return {Use::fit,
          card.name,
          format,
          {operands_of(workload.problem()), Finish::direct, m, n, k, 1, card.sm_count, card.memory_gbps},
          {}};
}

/// The chosen candidate comes first.
std::vector<LabelledTime> timings_of(std::vector<const report::ResultRow*> rows, const hopper::Sizes& sizes) {
  std::map<std::string, std::string> labels;
  for (const hopper::DenseConfig& config : hopper::dense_shortlist(sizes)) labels[name_of(config)] = label_of(config);
  const report::ResultRow* fastest = std::ranges::min(rows, {}, &report::ResultRow::time_us);
  std::stable_partition(rows.begin(), rows.end(), std::mem_fn(&report::ResultRow::chosen));
  std::vector<LabelledTime> timings;
  for (const report::ResultRow* row : rows) {
    const bool is_rival = row->backend == name(Backend::cublaslt) && row->config.find(" #0 ") != std::string::npos;
    const bool is_listed = row->backend == name(Backend::hopper) && labels.contains(row->config);
    const std::string label(is_rival ? kRivalLabel : is_listed ? labels.at(row->config) : kOtherLabel);
    const bool is_new = std::ranges::count(timings, label, &LabelledTime::label) == 0;
    if (is_new && (is_rival || is_listed || row == fastest)) timings.push_back({label, row->time_us.value_or(0)});
  }
  return timings;
}

TimedCase parse_case(const std::vector<std::string>& words, const Card& card) {
  require(words.size() > 7, "a case has a use, a format, a finish, batches, m, n, k and at least one LABEL=TIME");
  require(words.size() <= kMostWords, "a case has {} words, and the limit is {}", words.size(), kMostWords);
  require(card.sm_count > 0, "a line `card SMS GB/S NAME` must come before the first case");
  TimedCase timed = untimed_case(card, parse_format(words[1]), parse_size("m", words[4], 1, kMostSize),
                                 parse_size("n", words[5], 1, kMostSize), parse_size("k", words[6], 1, kMostSize));
  timed.use = static_cast<Use>(find_name("use", words[0], kUses));
  timed.sizes.finish = kFinishes.at(find_name("finish", words[2], kFinishNames));
  timed.sizes.batches = parse_size("batches", words[3], 1, kMostBatches);
  for (const std::string& word : std::span(words).subspan(7)) {
    const std::vector<std::string> parts = split(word, "=");
    require(parts.size() == 2 && !normalized(parts[0]).empty(), "'{}' is not LABEL=TIME", word);
    const std::string label = normalized(parts[0]);
    require(std::ranges::count(timed.timings, label, &LabelledTime::label) == 0, "{} has two times; delete one", label);
    timed.timings.push_back({label, parse_number("a time", parts[1], kLeastUs, kMostUs, false)});
  }
  return timed;
}

}  // namespace

std::string label_of(const hopper::DenseConfig& config) {
  if (const auto* tiled = std::get_if<hopper::TiledConfig>(&config)) {
    return text("{}{}", tiled->boxes * kernels::kBoxTokens, "ntw"[static_cast<int>(tiled->sharing)]);
  }
  const auto& stream = std::get<hopper::StreamConfig>(config);
  const kernels::StreamShape& shape = stream.shape;
  return text("{}x{}k{}d{}s{}r{}{}", shape.tokens, shape.row_groups * kernels::kSlabRows, shape.k_groups, shape.depth,
              stream.split, stream.stages, stream.extra_token_tiles > 0 ? "e" : "");
}

std::vector<TimedCase> timed_cases_of(const report::Report& results, const std::string& path) {
  auto device = results.device;
  device.try_emplace("memory_gbps", std::to_string(kH100MemoryGbps));
  require(device["compute_capability"] == "9.0",
          "{} was measured on {}; only the Hopper kernels are fitted, so measure on an H100 or H200", path,
          device["name"]);
  require(std::ranges::count(results.results, report::Status::wrong, &report::ResultRow::status) == 0,
          "{} holds a wrong result; mend that kernel before it can become a default", path);
  const Card card = parse_card(device["name"], device["sms"], device["memory_gbps"]);

  using Weight = std::tuple<std::string, std::string, int64_t, int64_t>;
  std::map<Weight, std::size_t> weight_numbers;
  std::map<std::pair<std::size_t, int64_t>, std::vector<const report::ResultRow*>> rows_of_cases;
  for (const report::ResultRow& row : results.results) {
    if (std::ranges::count(kPlainSuites, row.suite) == 0 || row.mode != "default" || row.status != report::Status::ok ||
        !(row.time_us >= kLeastUs && row.time_us <= kMostUs) || std::min({row.m, row.n, row.k}) < 1 ||
        std::max({row.m, row.n, row.k}) > kMostSize) {
      continue;
    }
    const auto number = weight_numbers.try_emplace({row.suite, row.format, row.n, row.k}, weight_numbers.size()).first;
    rows_of_cases[{number->second, row.m}].push_back(&row);
  }

  std::vector<TimedCase> cases;
  for (const auto& [key, rows] : rows_of_cases) {
    if (std::ranges::count(rows, name(Backend::hopper), &report::ResultRow::backend) == 0) continue;
    const report::ResultRow& row = *rows.front();
    TimedCase timed = untimed_case(card, parse_format(row.format), row.m, row.n, row.k);
    timed.timings = timings_of(rows, timed.sizes);
    if (row.suite == "broad" && key.first % 2 == 1) timed.use = Use::test;
    cases.push_back(timed);
    timed.use = Use::keep;
    if (std::ranges::count(kKeptSuites, row.suite) > 0 && std::ranges::any_of(rows, &report::ResultRow::chosen))
      cases.push_back(timed);
  }
  return cases;
}

std::vector<TimedCase> read_timings(const std::string& path) {
  const std::string contents = read_text_file(path, kFileLimit);
  std::vector<TimedCase> cases;
  bool is_marked = false;
  Card card;
  int number = 0;
  for (const std::string_view line : lines_of(contents)) {
    ++number;
    const std::vector<std::string> words = split(line.substr(0, line.find('#')), " \t");
    if (words.empty()) continue;
    try {
      if (!std::exchange(is_marked, true)) {
        require(words.size() == 2 && normalized(words[0]) == kMark, "timings start with `{} {}`", kMark, kVersion);
        require(words[1] == kVersion, "these timings have version {}, and this matmill reads version {}", words[1],
                kVersion);
      } else if (normalized(words[0]) == "card") {
        require(words.size() > 3, "a card is `card SMS GB/S NAME`");
        std::string name = words[3];
        for (const std::string& word : std::span(words).subspan(4)) name += " " + word;
        card = parse_card(name, words[1], words[2]);
      } else {
        cases.push_back(parse_case(words, card));
      }
    } catch (const Error& error) {
      fail(error.code(), "{}:{}: {}", path, number, error.what());
    }
  }
  require(!cases.empty(), "{} holds no timings; `matmill fit RESULTS.json --save FILE` writes some", path);
  return cases;
}

std::string to_text(const std::vector<TimedCase>& cases) {
  std::string lines = text("{} {}\n", kMark, kVersion);
  Card last;
  for (const auto& [use, card_name, format, sizes, timings] : cases) {
    const Card card = {card_name, sizes.sm_count, sizes.memory_gbps};
    if (card != std::exchange(last, card)) lines += text("card {} {} {}\n", card.sm_count, card.memory_gbps, card.name);
    const auto finish = std::ranges::find(kFinishes, sizes.finish) - kFinishes.begin();
    lines += text("{} {} {} {} {} {} {}", kUses.at(static_cast<std::size_t>(use)), name(format),
                  kFinishNames.at(finish), sizes.batches, sizes.m, sizes.n, sizes.k);
    for (const auto& [label, us] : timings) lines += text(" {}={:.4g}", label, us);
    lines += '\n';
  }
  return lines;
}

}  // namespace matmill::measure
