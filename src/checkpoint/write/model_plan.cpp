#include "checkpoint/write/model_plan.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "checkpoint/layer.hpp"
#include "core/text.hpp"
#include "kernels/elements.cuh"

namespace matmill::checkpoint {
namespace {

using Names = std::vector<std::string>;

const Recipe kFp8Row = {{.encoding = Encoding::fp8_row}};

bool matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), layer_of(name).c_str(), 0) == 0 || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool matches_any(const std::string& pattern, const Names& names) {
  return std::ranges::any_of(names, [&](const std::string& name) { return matches(pattern, name); });
}

/// Empty for a layer that can be quantized.
std::string why_not_linear(const std::string& name, const StoredArray& array) {
  if (!holds_plain_values(array.dtype)) return "of type " + array.dtype;
  if (array.shape.size() == 3 && contains_any(name, {".experts.", "moe."})) return "experts in one tensor";
  if (const KeptKind* kind = kept_kind(layer_of(name))) return kind->reason;
  return array.shape.size() != 2 || layer_of(name) == name ? "not a linear layer's matrix" : "";
}

class Planner {
 public:
  Planner(const Arrays& arrays, const Request& request, ModelPlan& plan)
      : arrays_(arrays), request_(request), plan_(plan) {}

  void run() {
    Names linear;
    for (const auto& [name, array] : arrays_) {
      if (array.shape.size() < 2 || array.size == 0) continue;
      const std::string reason = why_not_linear(name, array);
      plan_.matrices[name] = {reason.empty(), {}, reason};
      if (reason.empty()) linear.push_back(name);
    }
    check_patterns(linear);
    std::map<std::string, Names> blocks_of_experts;
    for (const std::string& name : linear) {
      const std::string experts = experts_module(name);
      if (experts.empty()) plan_together(fused_arrays(name));
      if (!experts.empty()) blocks_of_experts[experts].push_back(name);
    }
    plan_experts(blocks_of_experts);
    plan_.notes.assign(notes_.begin(), notes_.end());
  }

 private:
  void check_patterns(const Names& linear) const {
    for (const std::string& pattern : request_.ignored) {
      require(std::ranges::any_of(arrays_, [&](const auto& entry) { return matches(pattern, entry.first); }),
              "--ignore {} matches no layer; give a whole name, with * for any text", pattern);
    }
    for (const auto& [pattern, recipe] : request_.exceptions) {
      require(matches_any(pattern, linear),
              "--layer-format {} matches no layer that is quantized; give a whole name, with * for any text", pattern);
    }
  }

  [[nodiscard]] Names fused_arrays(const std::string& name) const {
    Names names;
    for (const std::string& layer : fused_with(layer_of(name))) {
      const auto found = plan_.matrices.find(layer + ".weight");
      if (found != plan_.matrices.end() && found->second.is_linear) names.push_back(found->first);
    }
    return names;
  }

  [[nodiscard]] bool is_ignored(const Names& names) const {
    return std::ranges::any_of(request_.ignored,
                               [&](const std::string& pattern) { return matches_any(pattern, names); });
  }

  [[nodiscard]] bool fits(const Recipe& recipe, const Names& names) const {
    return std::ranges::all_of(
        names, [&](const std::string& name) { return arrays_.at(name).shape[1] % recipe.column_multiple() == 0; });
  }

  Recipe asked_for(const Names& names) {
    const auto exception =
        std::ranges::find_if(request_.exceptions, [&](const auto& entry) { return matches_any(entry.first, names); });
    Recipe recipe = exception == request_.exceptions.end() ? request_.recipe : exception->second;
    int32_t& group = recipe.storage.group_size;
    while (request_.fits_groups && is_integer(recipe.storage.encoding) && group > 32 && !fits(recipe, names))
      group /= 2;
    if (recipe.storage.encoding != Encoding::fp8_block || fits(recipe, names)) return recipe;
    notes_.insert("Layers whose columns are no multiple of 128 are fp8-row, since engines need whole blocks.");
    return kFp8Row;
  }

  /// Empty if the layers can all have this recipe.
  [[nodiscard]] std::string why_kept(const Names& names, const Recipe& recipe) const {
    if (is_ignored(names)) return "named by --ignore, or fused with such a layer";
    for (const std::string& name : names) {
      std::string reason = plan_.architecture.why_plain(layer_of(name), is_four_bit(recipe.storage.encoding));
      if (!reason.empty()) return reason;
    }
    return fits(recipe, names) ? "" : text("columns that are no multiple of {}", recipe.column_multiple());
  }

  void assign(const Names& names, const Recipe& recipe) {
    const std::string reason = why_kept(names, recipe);
    for (const std::string& name : names) {
      plan_.matrices[name] = {true, reason.empty() ? std::optional(recipe) : std::nullopt, reason};
    }
  }

  /// Engines need one format for all the layers that they fuse.
  void plan_together(const Names& names) { assign(names, asked_for(names)); }

  /// Transformers decodes all of a model's experts by one scheme, and expects 4-bit ones everywhere or nowhere.
  void plan_experts(const std::map<std::string, Names>& blocks) {
    Names all;
    for (const auto& [module, names] : blocks) all.insert(all.end(), names.begin(), names.end());
    if (all.empty()) return;
    for (const auto& [pattern, recipe] : request_.exceptions) {
      if (!matches_any(pattern, all)) continue;
      if (std::ranges::all_of(all, [&, &pattern = pattern](const std::string& name) { return matches(pattern, name); }))
        break;
      fail(ErrorCode::invalid_argument,
           "--layer-format {} names only some experts' layers, and Transformers needs one "
           "format for them all; name '*.experts.*' first",
           pattern);
    }
    const Recipe recipe = loadable_for_experts(asked_for(all), all);
    for (const auto& [module, names] : blocks) assign(names, recipe);
    const auto is_packed = [](const auto& entry) {
      return entry.second.recipe && is_four_bit(entry.second.recipe->storage.encoding);
    };
    const auto is_kept = [&](const std::string& name) { return !plan_.matrices[name].recipe; };
    const auto kept = std::ranges::find_if(all, is_kept);
    if (kept == all.end() || (is_fp8(recipe.storage.encoding) && !std::ranges::all_of(all, is_kept))) return;
    require(
        std::ranges::none_of(plan_.matrices, is_packed),
        "{} would stay plain ({}), and Transformers cannot load plain experts in a 4-bit model; give them a format, "
        "as with --layer-format '*.experts.*=fp8-row'",
        experts_module(*kept), plan_.matrices[*kept].reason);
  }

  /// Transformers decodes experts itself as it stacks them, and reads nothing but their codes and one array of scales.
  Recipe loadable_for_experts(Recipe recipe, const Names& names) {
    const Encoding encoding = recipe.storage.encoding;
    if (is_fp8(encoding) && has_block_scales(encoding)) {
      notes_.insert("Experts are fp8-row, since Transformers cannot decode their blocks.");
      return kFp8Row;
    }
    if (recipe.storage.asymmetric) notes_.insert("Experts are symmetric, since Transformers drops their zero points.");
    recipe.storage.asymmetric = false;
    recipe.unit_global_scale = true;
    const Recipe mxfp4 = {{.encoding = Encoding::mxfp4},
                          recipe.rule == ScaleRule::search ? recipe.rule : ScaleRule::automatic};
    if (!has_tensor_scale(encoding) || !fits(mxfp4, names) || !is_worse(recipe, mxfp4, names)) return recipe;
    notes_.insert("Experts are mxfp4, since Transformers drops their global scale, and nvfp4 is worse without it.");
    return mxfp4;
  }

  /// By the largest error on a sample of each matrix's rows.
  [[nodiscard]] bool is_worse(const Recipe& recipe, const Recipe& other, const Names& names) const {
    constexpr int64_t kSampledRows = 64;
    double worst = 0;
    double others_worst = 0;
    for (const std::string& name : names) {
      const LoadedWeight weight = load_plain(arrays_.at(name));
      Tensor sample = weight.tensor;
      const int64_t step = ceil_div(sample.rows, kSampledRows);
      sample.rows = ceil_div(sample.rows, step);
      sample.values.row_stride *= step;
      worst = std::max(worst, encode(Device::cpu(), recipe, sample, 0).error);
      others_worst = std::max(others_worst, encode(Device::cpu(), other, sample, 0).error);
    }
    return worst > others_worst;
  }

  const Arrays& arrays_;
  const Request& request_;
  ModelPlan& plan_;
  std::set<std::string> notes_;
};

}  // namespace

ModelPlan::ModelPlan(const Arrays& arrays, const Json& config, const Request& request) : architecture(config) {
  Planner(arrays, request, *this).run();
  const bool says_other_type = !is_among(declared_type(config), {"", "bfloat16"});
  for (const auto& [name, matrix] : matrices) {
    const bool is_fp4 = matrix.recipe && is_e2m1(matrix.recipe->storage.encoding);
    if (is_fp4 && (says_other_type || arrays.at(name).dtype != "BF16")) replaced_dtype = arrays.at(name).dtype;
  }
  if (!replaced_dtype.empty())
    notes.emplace_back("The model's type is now bfloat16, in which Transformers decodes FP4.");
}

std::string declared_type(const Json& config) { return config["dtype"].name_or(config["torch_dtype"].name_or("")); }

std::string layer_of(const std::string& name) {
  return name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : name;
}

}  // namespace matmill::checkpoint
