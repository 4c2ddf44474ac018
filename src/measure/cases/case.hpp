// One workload of `bench` or `check`, as plain data.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/formats.hpp"
#include "kernels/groups.cuh"
#include "matmill/training.hpp"

namespace matmill::measure {

enum class Task { product, layer, quantize, chain, weight_gradient };

enum class Data {
  normal,
  varied,       ///< normal, with magnitudes that differ between rows and blocks, so that a misplaced scale shows
  ones,         ///< every value and scale is 1, and the result is exact
  single_one,   ///< the weight is zero but for one element
  every_scale,  ///< the rows of a weight run through its one-byte scale codes: for NVFP4, all 127 non-negative ones
  far_scales,   ///< MXFP4: one group in each 128 columns is zero, under a scale up to 47 binades above the others
  exact_gates,  ///< a layer's gate and up weights, which with one_hot tokens make every intermediate a power of two
  one_hot,      ///< each row is zero but for a 1 or a 2
};

/// How an operand departs from the canonical layout. Distances are in elements.
struct Layout {
  bool transposed = false;
  std::int64_t padding = 0;  ///< after each row, or each column if transposed
  std::int64_t offset = 0;   ///< from an aligned address
  bool column_major_scales = false;
  std::int64_t scale_offset = 0;
  bool tensor_scale_per_row = false;  ///< of an nvfp4 weight

  friend bool operator==(const Layout&, const Layout&) = default;
};

struct LayerRouting {
  std::int32_t top_k = 0;
  std::vector<std::int32_t> ids;         ///< [tokens, top_k]
  std::vector<std::int32_t> expert_map;  ///< empty for none
  DType id_type = DType::i32;
  DType weight_type = DType::f32;
};

/// How a layer departs from the usual one, apart from its activation and biases.
struct LayerVariant {
  bool weights_on_input = false;
  bool gate_up_order = false;
  bool down_order = false;
  std::optional<std::int32_t> down_group_size;  ///< of int4
};

/// A layer has m tokens and hidden size k, and n counts the rows of w_gate_up. A quantizer takes an m by k matrix.
/// A chain is a dense decoder layer's four products in turn, and has the m, n and k of gate_up.
/// A weight gradient has the sizes and groups of the grouped product that it belongs to: its groups divide the m
/// tokens, x is [n, m], w is [k, m] and out is [experts, n, k].
struct Case {
  std::string suite;  ///< or the kind of hazard
  std::string label;
  Task task = Task::product;
  Format format = Format::bf16;
  std::int64_t m = 0;  ///< rows of x's buffer, per batch
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int64_t batches = 1;
  bool broadcast_x = false;
  bool broadcast_w = false;

  Grouping grouping = Grouping::none;
  std::int32_t experts = 1;
  std::vector<std::int32_t> index;
  LayerRouting routing;
  LayerVariant variant;
  std::optional<Pass> pass;                       ///< of a layer in training
  std::array<std::optional<DType>, 6> gradients;  ///< that a backward pass computes, in the order of MoeGradients
  std::string quantizer;
  std::int64_t qkv_width = 0;        ///< of a chain
  std::int64_t attention_width = 0;  ///< of a chain: the columns of qkv that the next product takes

  DType activation_type = DType::bf16;  ///< of weight-only formats, and of an x that the call quantizes
  bool quantizes_x = false;             ///< a product does so, if its format has a quantized x
  bool static_scales = false;           ///< for what a product or a layer quantizes
  std::optional<DType> out_type;        ///< by default x's type, or bf16 if x is quantized
  std::optional<DType> bias_type;       ///< of both products in a layer
  Epilogue epilogue;                    ///< a layer takes only the activation
  bool quantized_out = false;           ///< to fp8-group, whatever out_type says
  DType x_fp8_type = DType::e4m3;
  DType w_fp8_type = DType::e4m3;
  Encoding w_encoding = Encoding::fp8_row;  ///< where the format takes it in place of its own
  std::int32_t group_size = 128;
  bool asymmetric = false;
  bool packed = true;  ///< for weights that have a packed layout
  Layout x;
  Layout w;
  Layout out;

  Data data = Data::normal;
  std::optional<std::int64_t> nan_row;  ///< of x; a weight gradient's token
  std::uint64_t seed = 0;
  Options options;
  bool defaults_only = false;  ///< too costly to check on every candidate
  bool concurrent = false;     ///< also check it beside other work
  std::int64_t calls = 1;      ///< how often a program runs it, which ranks it for the tuner
};

constexpr SwigluParameters kGptOssSwiglu = {1.702F, 7, 1};

inline std::span<const Format> all_formats() { return kFormats; }
inline bool has_experts(const Case& spec) { return spec.task == Task::layer || spec.grouping != Grouping::none; }
/// Whether a mixture-of-experts layer can have this format.
bool has_layers(Format format);
/// Whether groups can divide its k.
bool has_weight_gradients(Format format);

Case dense_case(Format format, std::int64_t m, std::int64_t n, std::int64_t k);

/// Lays out `rows[e]` rows for expert e. Every expert of a masked buffer has room for the largest count; `spare_rows`
/// more belong to no expert, except under Grouping::starts, which has no such rows.
Case grouped_case(Format format, Grouping grouping, std::span<const std::int32_t> rows, std::int64_t n, std::int64_t k,
                  std::int64_t spare_rows = 0);

/// The gradient of that product's weights. Plain operands have their tokens as rows in memory; for fp8-block, each
/// expert's count is raised to a multiple of 128, unless the call is to cast the operands.
Case weight_gradient_case(Format format, Grouping grouping, std::span<const std::int32_t> rows, std::int64_t n,
                          std::int64_t k, std::int64_t spare_rows = 0, bool casts = false);

Case layer_case(Format format, std::int32_t experts, std::int64_t hidden, std::int64_t intermediate,
                LayerRouting routing, Activation activation = Activation::swiglu);

/// A layer's pass in training. The backward pass gives the gradient of every plain input, in x's type, and has FP8
/// weights stored transposed.
Case pass_case(Case layer, Pass pass);

/// The products of a chain, each with the layout in which the one before leaves its x.
std::vector<Case> links_of(const Case& chain);

/// Of x as the call gets it.
Storage x_storage(const Case& spec);
/// What a product quantizes x to; plain if it leaves x as it is.
Encoding x_quantization(const Case& spec);
Storage w_storage(const Case& spec);
DType out_type(const Case& spec);
Storage out_storage(const Case& spec);
/// Of a product, or of a layer's intermediate.
std::int64_t out_cols(const Case& spec);

/// The epilogue and the options, as far as they depart from the defaults.
std::vector<std::string> mode_words(const Case& spec);

/// The local expert of each (token, choice) of a layer, or -1.
std::vector<std::int32_t> local_experts(const Case& spec);

/// The rows that each expert multiplies: of a grouped problem's buffer, or of a layer's slots sorted by expert.
/// Empty segments are left out.
std::vector<Segment> segments_of(const Case& spec);
std::int64_t longest_segment(const Case& spec);

/// The rows that are multiplied, over all batches or groups.
std::int64_t total_rows(const Case& spec);

/// The format, the shape and whatever departs from the defaults.
std::string summary(const Case& spec);

}  // namespace matmill::measure
