#include "measure/cases/tunableop.hpp"

#include <algorithm>
#include <cctype>
#include <map>

#include "core/json.hpp"
#include "core/parse.hpp"
#include "core/text.hpp"
#include "core/text_file.hpp"

namespace matmill::measure {
namespace {

DType tunableop_type(const std::string& word) {
  static const std::map<std::string, DType> kTypes = {{"float", DType::f32},          {"tf32", DType::f32},
                                                      {"half", DType::f16},           {"bfloat16", DType::bf16},
                                                      {"float8e4m3fn", DType::e4m3},  {"float8e5m2", DType::e5m2},
                                                      {"float4e2m1fnx2", DType::e2m1}};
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

/// Splits at underscores, but for those inside the names of types.
std::vector<std::string> parts_of(std::string field) {
  for (const std::string_view start : {"float8_", "float4_", "e2m1fn_", "bf16x9_"}) {
    for (auto at = field.find(start); at != std::string::npos; at = field.find(start)) {
      field.erase(at + start.size() - 1, 1);
    }
  }
  return split(field, "_");
}

/// The parts of "ab_m_n_k", followed by named ones such as "B_batch", "ld_a_b_c" and "bias_T".
class TunableOpSizes {
 public:
  explicit TunableOpSizes(const std::string& field) : parts_(parts_of(field)) {
    require(parts_.size() >= 4 && parts_[0].size() == 2 && parts_[0].find_first_not_of("nt") == std::string::npos,
            "'{:.60}' is not of the form tn_M_N_K_ld_A_B_C", field);
    for (std::size_t at = 4; at < parts_.size();) {
      const std::string& part = parts_[at++];
      require(is_among(part, {"ld", "a", "b", "c", "as", "bs", "ast", "bst", "dscale", "fast", "rw", "bias", "act",
                              "compute", "swz"}),
              "it has the unknown part '{:.20}'", part);
      starts_[part] = at;
      at += part == "ld" ? 3 : 1;
      require(at <= parts_.size(), "its part '{}' is cut short", part);
      while (part == "swz" && at < parts_.size() && number_in<int>(parts_[at])) ++at;
    }
  }

  [[nodiscard]] const std::string& operator[](std::size_t at) const { return parts_[at]; }

  /// Null if there is no such part.
  [[nodiscard]] const std::string* after(const std::string& part, std::size_t offset = 0) const {
    return starts_.contains(part) ? &parts_[starts_.at(part) + offset] : nullptr;
  }

  [[nodiscard]] std::string word_or(const std::string& part, const std::string& fallback) const {
    return after(part) != nullptr ? *after(part) : fallback;
  }

 private:
  std::vector<std::string> parts_;
  std::map<std::string, std::size_t> starts_;
};

/// ROCm's and older lines say whether scales are per row. Newer ones number the scaling of each operand: 0 for a
/// tensor, 1 for rows, and from 2 on for blocks of 1x16, 1x32, 1x128 and 128x128.
Format scaled_format(const TunableOpSizes& sizes) {
  using enum Format;
  static const std::map<std::string, Format> kScalings = {
      {"00", fp8_tensor}, {"11", fp8_row}, {"22", nvfp4}, {"33", mxfp8}, {"54", fp8_block}};
  const std::string row_wise = sizes.word_or("rw", "");
  const std::string w = sizes.word_or("ast", row_wise);
  const std::string x = sizes.word_or("bst", row_wise);
  require(!w.empty() && !x.empty(), "it lacks the parts ast and bst, or rw");
  require(kScalings.contains(w + x), "matmill has no format with the scalings ast_{:.8} and bst_{:.8}", w, x);
  const bool is_mxfp4 = w == "3" && sizes.word_or("a", "").starts_with("float4");
  return is_mxfp4 ? mxfp4 : kScalings.at(w + x);
}

void set_scaled_types(const std::vector<std::string>& op, const TunableOpSizes& sizes, Case& spec) {
  const DType w = tunableop_type(sizes.word_or("a", op[1]));
  const DType x = tunableop_type(sizes.word_or("b", op[2]));
  const int bits = spec.format == Format::nvfp4 || spec.format == Format::mxfp4 ? 4 : 8;
  require(bits_of(w) == bits && bits_of(x) == bits, "a product with these scales needs FP{} operands", bits);
  if (bits == 8) {
    spec.w_fp8_type = w;
    spec.x_fp8_type = x;
    spec.options.fast_accumulation = sizes.word_or("fast", "0") != "0";
  }
  if (const DType out = plain_type(sizes.word_or("c", op[3]), "the output"); out != out_type(spec)) spec.out_type = out;
}

void set_epilogue(const TunableOpSizes& sizes, bool biased, Case& spec) {
  if (biased && sizes.after("bias") == nullptr) spec.bias_type = out_type(spec);
  if (const std::string bias = sizes.word_or("bias", "none"); bias != "none")
    spec.bias_type = plain_type(bias, "the bias");
  // cuBLASLt's GELU is the approximation by tanh. With matmill, a ReLU follows the bare product.
  const std::string activation = sizes.word_or("act", "none");
  require(is_among(activation, {"none", "gelu", "relu"}), "it has the unknown activation '{:.20}'", activation);
  if (activation == "gelu") spec.epilogue.activation = Activation::gelu_tanh;
}

/// TunableOp speaks column-major BLAS: its A is our w, its B our x, its m our n and its n our m.
Case product_of(const std::string& op_field, const std::string& sizes_field) {
  const std::vector<std::string> op = parts_of(op_field);
  const bool scaled = op[0] == "scaledgemmtunableop";
  const bool batched = op[0] == "gemmstridedbatchedtunableop";
  const bool biased = op[0] == "gemmandbiastunableop";
  require(scaled || batched || biased || op[0] == "gemmtunableop", "matmill does not know the operator {:.60}", op[0]);
  require(op.size() == (scaled ? 5 : 3), "'{:.80}' does not name its types and transposes", op_field);
  const TunableOpSizes sizes(sizes_field);
  require(op.back() == sizes[0], "its transposes are given as both {:.8} and {}", op.back(), sizes[0]);
  require(scaled || batched == (sizes.after("b") != nullptr),
          "a batch, B_N, belongs to batched operators, and to all of them");

  if (!scaled) plain_type(op[1], "the type");
  const Format format = scaled ? scaled_format(sizes) : parse_format(op[1]);
  Case spec = dense_case(format, parse_size("n", sizes[2]), parse_size("m", sizes[1]), parse_size("k", sizes[3]));
  if (scaled) set_scaled_types(op, sizes, spec);
  set_epilogue(sizes, biased, spec);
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
