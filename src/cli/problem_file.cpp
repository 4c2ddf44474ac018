#include "cli/problem_file.hpp"

#include <algorithm>
#include <cctype>
#include <limits>
#include <map>

#include "cli/parse.hpp"
#include "core/text.hpp"
#include "core/text_file.hpp"
#include "measure/cases/cost.hpp"
#include "measure/cases/routing.hpp"
#include "measure/cases/routing_file.hpp"
#include "measure/tune/tuner.hpp"

namespace matmill::cli {
namespace {

using measure::Case;
using measure::Layout;

int32_t size_in(std::string_view role, std::string_view word, int least = 1,
                int most = std::numeric_limits<int32_t>::max()) {
  return static_cast<int32_t>(parse_number(role, word, least, most, /*whole=*/true));
}

/// Also keeps the arithmetic on strides from overflowing.
tuning::Signature checked_signature(const Case& spec) {
  const auto padded = [](int64_t size, int64_t padding) { return static_cast<double>(size + padding); };
  const int64_t padding = std::max({spec.x.padding, spec.w.padding, spec.out.padding});
  const double side = padded(std::max({spec.m, spec.n, spec.k}), padding);
  require(measure::memory_bytes(spec, 1) < 1e15 && side * side * padded(spec.batches, spec.experts) < 1e18,
          "it is too large for any device");
  return measure::signature_of(spec);
}

/// The words of a signature: "name=value", or a bare name.
class Words {
 public:
  explicit Words(const std::vector<std::string>& words) {
    for (const std::string& word : words) {
      const std::size_t equals = std::min(word.find('='), word.size());
      values_[word.substr(0, equals)] = word.substr(std::min(equals + 1, word.size()));
    }
  }

  [[nodiscard]] bool has(const std::string& key) const { return values_.contains(key); }

  [[nodiscard]] const std::string& at(const std::string& key) const {
    require(has(key), "the problem lacks {}=", key);
    return values_.at(key);
  }

  [[nodiscard]] int32_t size_or(const std::string& key, int32_t fallback) const {
    return has(key) ? size_in(key, at(key), 0) : fallback;
  }

  /// The enumeration's first value if the word is missing.
  template <class Enum>
  [[nodiscard]] Enum named(const std::string& key) const {
    std::vector<std::string_view> names;
    while (name(static_cast<Enum>(names.size())) != "unknown") names.push_back(name(static_cast<Enum>(names.size())));
    return has(key) ? static_cast<Enum>(find_name(key, at(key), names)) : Enum{};
  }

  [[nodiscard]] Layout layout(const std::string& role) const {
    return {.transposed = has(role + ".transposed"),
            .padding = size_or(role + ".padding", 0),
            .offset = int64_t{size_or(role + ".alignment", 0)} % 16 * 8 / bits_of(named<DType>(role)),
            .column_major_scales = has(role + ".scales")};
  }

 private:
  std::map<std::string, std::string> values_;
};

/// The case's task, sizes and groups.
Case shaped(const Words& words, Format format, int32_t m, const Popularity& popularity) {
  constexpr int64_t kMostRoutedRows = 1 << 24;
  constexpr int64_t kMostDrawingSteps = int64_t{1} << 34;  // each pick walks through the experts
  const int32_t n = size_in("n", words.at("n"));
  const int32_t k = size_in("k", words.at("k"));
  if (!words.has("experts")) return measure::dense_case(format, m, n, k);
  const int32_t experts = size_in("experts", words.at("experts"), 1, measure::kMostExperts);
  const int32_t top_k = words.has("layer") ? size_in("top-k", words.at("top-k"), 1, 1024) : 1;
  require(int64_t{m} * top_k <= kMostRoutedRows, "it routes more than {} rows", kMostRoutedRows);
  if (!words.has("layer")) {
    const auto grouping = words.named<Grouping>("grouping");
    return measure::grouped_case(format, grouping, measure::rows_filling(m, grouping, popularity(experts)), n, k);
  }
  const bool mapped = words.has("global-experts");
  const int32_t global =
      mapped ? size_in("global-experts", words.at("global-experts"), 1, measure::kMostExperts) : experts;
  require(int64_t{m} * top_k * global <= kMostDrawingSteps, "it has too many tokens to route over {} experts", global);
  measure::LayerRouting routing;
  routing.top_k = top_k;
  for (int32_t id = 0; mapped && id < global; ++id) routing.expert_map.push_back(id < experts ? id : -1);
  Case spec = measure::layer_case(format, experts, k, n / 2, std::move(routing));
  spec.m = m;
  return spec;
}

void set_types(const Words& words, Case& spec) {
  const auto x = words.named<DType>("x");
  const auto w = words.named<DType>("w");
  if (x == DType::f16) spec.activation_type = x;
  if (x == DType::e5m2) spec.x_fp8_type = x;
  if (w == DType::e5m2) spec.w_fp8_type = w;
  if (spec.format == Format::fp8_a16) spec.fp8_a16_encoding = words.named<Encoding>("w.encoding");
  spec.group_size = words.size_or("group", spec.group_size);
  spec.asymmetric = words.has("asymmetric");
  spec.packed = words.has("w.packed");
  spec.quantized_out = words.has("out.encoding");
  const auto out = words.named<DType>("out");
  if (!spec.quantized_out && out != out_type(spec)) spec.out_type = out;
  if (words.has("bias")) spec.bias_type = words.named<DType>("bias");
}

DType tunableop_type(const std::string& word) {
  static const std::map<std::string, DType> kTypes = {{"float", DType::f32},         {"tf32", DType::f32},
                                                      {"half", DType::f16},          {"bfloat16", DType::bf16},
                                                      {"float8e4m3fn", DType::e4m3}, {"float8e5m2", DType::e5m2}};
  require(kTypes.contains(word), "matmill has no {} products", word);
  return kTypes.at(word);
}

DType plain_type(const std::string& word, std::string_view role) {
  const DType type = tunableop_type(word);
  require(bits_of(type) > 8, "{} is {}; matmill takes float, Half or BFloat16 there", role, word);
  return type;
}

/// A matrix of `rows` by `cols` as matmill sees it, whose lines are `leading` elements apart.
Layout tunableop_layout(std::string_view role, const std::string* leading, bool transposed, int64_t rows,
                        int64_t cols) {
  const int64_t length = transposed ? rows : cols;
  const int64_t stride = leading == nullptr ? length : size_in(role, *leading, 0);
  if ((transposed ? cols : rows) == 1) return {.transposed = transposed};
  require(stride >= length, "{} is {}, less than the {} elements that it must span", role, stride, length);
  return {.transposed = transposed, .padding = stride - length};
}

/// The parts of "ab_m_n_k", followed by any of "B_batch", "ld_a_b_c", "rw_0" and "bias_T".
class TunableOpSizes {
 public:
  explicit TunableOpSizes(const std::string& field) : parts_(split(field, "_")) {
    require(parts_.size() >= 4 && parts_[0].size() == 2 && parts_[0].find_first_not_of("nt") == std::string::npos,
            "'{:.60}' is not of the form tn_M_N_K_ld_A_B_C", field);
    static const std::map<std::string, std::size_t> kCounts = {{"b", 1}, {"ld", 3}, {"rw", 1}, {"bias", 1}};
    for (std::size_t at = 4; at < parts_.size(); at += 1 + kCounts.at(parts_[at])) {
      require(kCounts.contains(parts_[at]), "it has the unknown part '{:.20}'", parts_[at]);
      require(at + kCounts.at(parts_[at]) < parts_.size(), "its part '{}' is cut short", parts_[at]);
      starts_[parts_[at]] = at + 1;
    }
  }

  [[nodiscard]] const std::string& operator[](std::size_t at) const { return parts_[at]; }

  /// Null if there is no such part.
  [[nodiscard]] const std::string* after(const std::string& part, std::size_t offset = 0) const {
    return starts_.contains(part) ? &parts_[starts_.at(part) + offset] : nullptr;
  }

 private:
  std::vector<std::string> parts_;
  std::map<std::string, std::size_t> starts_;
};

void set_scaled_types(const std::vector<std::string>& op, const TunableOpSizes& sizes, Case& spec) {
  require(sizes.after("rw") != nullptr, "it lacks the part rw_0 or rw_1");
  spec.format = size_in("rw", *sizes.after("rw"), 0, 1) == 1 ? Format::fp8_row : Format::fp8_tensor;
  spec.w_fp8_type = tunableop_type(op[1]);
  spec.x_fp8_type = tunableop_type(op[2]);
  require(bits_of(spec.w_fp8_type) == 8 && bits_of(spec.x_fp8_type) == 8, "a scaled product needs FP8 operands");
  if (const DType out = plain_type(op[3], "the output"); out != out_type(spec)) spec.out_type = out;
  const std::string* bias = sizes.after("bias");
  if (bias != nullptr && *bias != "none") spec.bias_type = plain_type(*bias, "the bias");
}

/// TunableOp speaks column-major BLAS: its A is our w, its B our x, its m our n and its n our m.
Case tunableop_case(std::string op_field, const std::string& sizes_field) {
  for (auto at = op_field.find("float8_"); at != std::string::npos; at = op_field.find("float8_")) {
    op_field.erase(at + 6, 1);
  }
  const std::vector<std::string> op = split(op_field, "_");
  const bool scaled = op[0] == "scaledgemmtunableop";
  const bool batched = op[0] == "gemmstridedbatchedtunableop";
  const bool biased = op[0] == "gemmandbiastunableop";
  require(scaled || batched || biased || op[0] == "gemmtunableop", "matmill does not know the operator {:.60}", op[0]);
  require(op.size() == (scaled ? 5 : 3), "'{:.80}' does not name its types and transposes", op_field);
  const TunableOpSizes sizes(sizes_field);
  require(op.back() == sizes[0], "its transposes are given as both {:.8} and {}", op.back(), sizes[0]);
  require(batched == (sizes.after("b") != nullptr), "a batch, B_N, belongs to batched operators, and to all of them");

  if (!scaled) plain_type(op[1], "the type");
  const Format format = scaled ? Format::fp8_tensor : parse_format(op[1]);
  Case spec = measure::dense_case(format, size_in("n", sizes[2]), size_in("m", sizes[1]), size_in("k", sizes[3]));
  if (scaled) set_scaled_types(op, sizes, spec);
  if (biased) spec.bias_type = out_type(spec);
  if (batched) spec.batches = size_in("the batch", *sizes.after("b"));
  spec.w = tunableop_layout("lda", sizes.after("ld", 0), sizes[0][0] == 'n', spec.n, spec.k);
  spec.x = tunableop_layout("ldb", sizes.after("ld", 1), sizes[0][1] == 't', spec.m, spec.k);
  spec.out = tunableop_layout("ldc", sizes.after("ld", 2), false, spec.m, spec.n);
  checked_signature(spec);
  return spec;
}

Case unrouted_case_of(const tuning::Signature& signature, const Popularity& popularity) {
  const std::vector<std::string> parts = split(signature.words, " ");
  require(!parts.empty(), "the problem is empty");
  const Words words(parts);
  Case spec = shaped(words, parse_format(parts[0]), size_in("m", text("{}", signature.m)), popularity);
  set_types(words, spec);
  spec.x = words.layout("x");
  spec.w = words.layout("w");
  spec.out = words.layout("out");
  if (words.has("batches")) spec.batches = size_in("batches", words.at("batches"));
  spec.broadcast_x = words.has("x.broadcast");
  spec.broadcast_w = words.has("w.broadcast");
  spec.epilogue = {words.named<Activation>("activation"), words.has("accumulate")};
  spec.options.backend = words.named<Backend>("backend");
  spec.options.fast_accumulation = words.has("fast-accumulation");
  spec.options.constant_weights = words.has("constant-weights");
  spec.options.batch_invariant = words.has("batch-invariant");
  spec.options.max_sms = words.size_or("max-sms", 0);
  // An entry for anything else would never be found.
  const tuning::Signature rebuilt = checked_signature(spec);
  require(rebuilt == signature, "the tuner cannot build [{}]; the nearest is [{}]", signature.words, rebuilt.words);
  return spec;
}

void parse_line(std::string_view line, const Popularity& popularity, std::vector<Case>& problems) {
  if (line.starts_with('{')) {
    const tuning::Contents contents = tuning::parse(line);
    if (!contents.bad_lines.empty()) throw Error(ErrorCode::invalid_argument, contents.bad_lines.front().reason);
    for (const tuning::Entry& entry : contents.entries) problems.push_back(unrouted_case_of(entry.problem, popularity));
    for (const tuning::Recorded& recorded : contents.problems) {
      problems.push_back(unrouted_case_of(recorded.problem, popularity));
      problems.back().calls = recorded.calls;
    }
    return;
  }
  require(line.find('\0') == std::string_view::npos, "it holds a NUL");
  std::string lower(line);
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const std::vector<std::string> fields = split(lower, ",;|\t \"'\u00A0");
  if (fields.empty() || fields[0].starts_with('#') || fields[0] == "validator") return;
  // A spreadsheet may have added an index or moved the columns.
  const auto op = std::ranges::find_if(fields, [](const std::string& f) { return f.find("tunableop") != f.npos; });
  require(op != fields.end(), "'{:.40}' is neither a line of TunableOp nor a recorded problem", line);
  const auto sizes = std::ranges::find_if(fields, [](const std::string& f) { return f.find('_') == 2; });
  require(sizes != fields.end(), "the sizes are missing; they look like tn_M_N_K_ld_A_B_C");
  problems.push_back(tunableop_case(*op, *sizes));
}

}  // namespace

void route(Case& spec, const Popularity& popularity) {
  measure::LayerRouting& routing = spec.routing;
  if (spec.task != measure::Task::layer || !routing.ids.empty()) return;
  const auto experts = routing.expert_map.empty() ? spec.experts : static_cast<int32_t>(routing.expert_map.size());
  routing.ids = measure::skewed_routing(spec.m, routing.top_k, popularity(experts)).ids;
}

Case case_of(const tuning::Signature& signature, const Popularity& popularity) {
  Case spec = unrouted_case_of(signature, popularity);
  route(spec, popularity);
  return spec;
}

ProblemFile parse_problem_file(std::string_view contents, const Popularity& popularity) {
  ProblemFile file;
  for (int number = 0; const std::string_view line : lines_of(contents)) {
    ++number;
    try {
      parse_line(line, popularity, file.problems);
    } catch (const Error& error) {
      file.bad_lines.push_back({number, error.what()});
    }
  }
  return file;
}

}  // namespace matmill::cli
