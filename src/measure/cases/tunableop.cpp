#include "measure/cases/tunableop.hpp"

#include <algorithm>
#include <cctype>
#include <map>

#include "core/parse.hpp"
#include "core/text.hpp"
#include "core/text_file.hpp"

namespace matmill::measure {
namespace {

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
  const int64_t stride = leading == nullptr ? length : parse_size(role, *leading, 0);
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
  spec.format = parse_size("rw", *sizes.after("rw"), 0, 1) == 1 ? Format::fp8_row : Format::fp8_tensor;
  spec.w_fp8_type = tunableop_type(op[1]);
  spec.x_fp8_type = tunableop_type(op[2]);
  require(bits_of(spec.w_fp8_type) == 8 && bits_of(spec.x_fp8_type) == 8, "a scaled product needs FP8 operands");
  if (const DType out = plain_type(op[3], "the output"); out != out_type(spec)) spec.out_type = out;
  const std::string* bias = sizes.after("bias");
  if (bias != nullptr && *bias != "none") spec.bias_type = plain_type(*bias, "the bias");
}

/// TunableOp speaks column-major BLAS: its A is our w, its B our x, its m our n and its n our m.
Case product_of(std::string op_field, const std::string& sizes_field) {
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
  Case spec = dense_case(format, parse_size("n", sizes[2]), parse_size("m", sizes[1]), parse_size("k", sizes[3]));
  if (scaled) set_scaled_types(op, sizes, spec);
  if (biased) spec.bias_type = out_type(spec);
  if (batched) spec.batches = parse_size("the batch", *sizes.after("b"));
  spec.w = tunableop_layout("lda", sizes.after("ld", 0), sizes[0][0] == 'n', spec.n, spec.k);
  spec.x = tunableop_layout("ldb", sizes.after("ld", 1), sizes[0][1] == 't', spec.m, spec.k);
  spec.out = tunableop_layout("ldc", sizes.after("ld", 2), false, spec.m, spec.n);
  return spec;
}

}  // namespace

std::optional<Case> tunableop_case(std::string_view line) {
  require(line.find('\0') == std::string_view::npos, "it holds a NUL");
  std::string lower(line);
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const std::vector<std::string> fields = split(lower, ",;|\t \"'\u00A0");
  if (fields.empty() || fields[0].starts_with('#') || fields[0] == "validator") return {};
  // A spreadsheet may have added an index or moved the columns.
  const auto op = std::ranges::find_if(fields, [](const std::string& f) { return f.find("tunableop") != f.npos; });
  require(op != fields.end(), "'{:.40}' is neither a line of TunableOp nor a recorded problem", line);
  const auto sizes = std::ranges::find_if(fields, [](const std::string& f) { return f.find('_') == 2; });
  require(sizes != fields.end(), "the sizes are missing; they look like tn_M_N_K_ld_A_B_C");
  return product_of(*op, *sizes);
}

}  // namespace matmill::measure
