#include <array>

#include "measure/cases/hazards.hpp"

namespace matmill::measure {
namespace {

using enum Format;
using Cases = std::vector<Case>;

Case dense(Format format, int64_t m, int64_t n, int64_t k) { return varied(dense_case(format, m, n, k)); }

Cases row_counts(bool /*small*/) {
  Cases cases;
  for (const Format format : all_formats()) {
    for (const int64_t m : {1, 7, 16, 17, 64, 65, 129, 300}) cases.push_back(dense(format, m, 256, 512));
  }
  for (const int64_t m : {2, 8, 9, 24, 32, 33, 48, 55, 63, 80, 88, 96, 100, 112, 119, 128, 192, 256, 257}) {
    for (const Format format : {bf16, fp8_block, int4}) cases.push_back(dense(format, m, 384, 384));
  }
  return cases;
}

/// Far more tiles than the card has multiprocessors, and far fewer.
Cases many_tiles(bool small) {
  Cases cases;
  for (const Format format : {bf16, fp8_row, fp8_block, fp8_a16, int4, nvfp4_a16, mxfp4_a16, mxfp8_a16}) {
    cases.push_back(dense(format, 5, small ? 2064 : 36880, 640));
    cases.push_back(dense(format, 40, 64, small ? 2176 : 16512));
  }
  return cases;
}

Cases empty_work(bool /*small*/) {
  Cases cases;
  for (const Format format : {bf16, fp8_block, int4, nvfp4}) {
    cases.push_back(dense(format, 0, 128, 128));
    cases.push_back(dense(format, 8, 0, 128));
    cases.push_back(dense(format, 8, 128, 0));
    cases.push_back(with(dense(format, 8, 128, 0), [](Case& c) { c.bias_type = DType::f32; }));
  }
  cases.push_back(with(dense(bf16, 64, 128, 0), [](Case& c) {
    c.label = "the weight gradient of an expert without rows";
    c.x.transposed = c.w.transposed = true;
  }));
  return cases;
}

Cases tail_tiles(bool small) {
  if (small) return {dense(fp8_block, 320, 256, 256), dense(fp8_row, 288, 192, 512)};
  const auto costly = [](Case& c) { c.defaults_only = true; };
  return {dense(fp8_block, 1088, 2048, 2048), with(dense(fp8_row, 8352, 1536, 4096), costly)};
}

Cases odd_widths(bool /*small*/) {
  Cases cases;
  for (const Format format : all_formats()) {
    cases.push_back(dense(format, 5, 464, 232));
    cases.push_back(dense(format, 19, 200, 336));  // ragged, with 16-byte rows even in FP8
    cases.push_back(dense(format, 33, 64, 192));
    cases.push_back(dense(format, 3, 192, 64));
    cases.push_back(dense(format, 12, 136, 2880));
    cases.push_back(dense(format, 4, 77, 160));
    cases.push_back(dense(format, 3, 37, 51));
    cases.push_back(dense(format, 1, 1, 1));
  }
  return cases;
}

Cases strided_views(bool /*small*/) {
  Cases cases;
  for (const Format format : {bf16, fp8_tensor, fp8_row, fp8_block, fp8_a16, int4, nvfp4, mxfp8}) {
    const Case base = dense(format, 4, 192, 256);
    cases.push_back(with(base, [](Case& c) { c.x.padding = 128; }));
    cases.push_back(with(base, [](Case& c) { c.w.padding = c.out.padding = 32; }));
    cases.push_back(with(base, [](Case& c) { c.x.offset = c.w.offset = c.out.offset = 32; }));
    cases.push_back(with(base, [](Case& c) { c.out.offset = c.out.padding = 1; }));
    cases.push_back(with(base, [](Case& c) { c.x.offset = c.x.padding = c.w.offset = c.w.padding = 2; }));
    if (format != bf16) cases.push_back(with(base, [](Case& c) { c.x.scale_offset = c.w.scale_offset = 1; }));
  }
  for (const int64_t m : {1, 16, 37, 200}) {
    cases.push_back(with(dense(fp8_block, m, 256, 640), [](Case& c) { c.x.column_major_scales = true; }));
  }
  cases.push_back(with(dense(fp8_block, 16, 384, 640), [](Case& c) { c.w.column_major_scales = true; }));
  for (const bool column_major : {false, true}) {  // a weight's gradient
    cases.push_back(with(dense(fp8_block, 272, 144, 400), [&](Case& c) {
      c.w_encoding = Encoding::fp8_group;
      c.x.column_major_scales = c.w.column_major_scales = column_major;
    }));
  }
  return cases;
}

Cases transposes(bool /*small*/) {
  Cases cases;
  for (const Format format : {fp32, tf32, fp16, bf16, fp8_tensor}) {
    for (const int which : {1, 2, 3, 4, 7}) {
      cases.push_back(with(dense(format, 48, 144, 272), [which](Case& c) {
        c.x.transposed = (which & 1) != 0;
        c.w.transposed = (which & 2) != 0;
        c.out.transposed = (which & 4) != 0;
      }));
    }
  }
  return cases;
}

Cases batches(bool /*small*/) {
  Cases cases;
  for (const Format format : {fp32, bf16, fp8_tensor, fp8_row, fp8_block, int4, nvfp4, mxfp8}) {
    const Case base = with(dense(format, 20, 144, 256), [](Case& c) { c.batches = 3; });
    cases.push_back(with(base, [](Case& c) { c.bias_type = DType::bf16; }));
    cases.push_back(with(base, [](Case& c) { c.broadcast_w = true; }));
    cases.push_back(with(base, [](Case& c) { c.broadcast_x = true; }));
  }
  return cases;
}

Cases output_types(bool /*small*/) {
  constexpr std::array kTypes = {DType::bf16, DType::f16, DType::f32};
  Cases cases;
  for (std::size_t turn = 0; const Format format : all_formats()) {
    for (std::size_t i = 0; i < kTypes.size(); ++i) {
      cases.push_back(with(dense(format, 9, 208, 1024), [&](Case& c) {
        c.out_type = kTypes[i];
        c.bias_type = kTypes[(i + turn) % kTypes.size()];
      }));
    }
    ++turn;
  }
  return cases;
}

Cases e5m2(bool /*small*/) {
  Cases cases;
  for (const Format format : {fp8_tensor, fp8_row, fp8_block, mxfp8}) {
    const Case base = dense(format, 24, 256, 384);
    cases.push_back(with(base, [](Case& c) { c.x_fp8_type = DType::e5m2; }));
    cases.push_back(with(base, [](Case& c) { c.w_fp8_type = DType::e5m2; }));
    cases.push_back(with(base, [](Case& c) { c.x_fp8_type = c.w_fp8_type = DType::e5m2; }));
  }
  cases.push_back(with(dense(mxfp4_a8, 24, 256, 384), [](Case& c) { c.x_fp8_type = DType::e5m2; }));
  cases.push_back(with(dense(fp8_a16, 24, 256, 384), [](Case& c) { c.w_fp8_type = DType::e5m2; }));
  return cases;
}

Cases weight_only(bool /*small*/) {
  Cases cases;
  for (const DType type : {DType::bf16, DType::f16}) {
    const auto base = [type](Format format) {
      return with(dense(format, 11, 200, 672), [type](Case& c) { c.activation_type = type; });
    };
    for (const int32_t group_size : {32, 64, 128, 0}) {
      for (const bool asymmetric : {false, true}) {
        for (const Format format : {int4, int4_a8}) {
          cases.push_back(with(base(format), [&](Case& c) {
            c.group_size = group_size;
            c.asymmetric = asymmetric;
          }));
        }
      }
    }
    for (const Encoding encoding : {Encoding::fp8_tensor, Encoding::fp8_row, Encoding::fp8_block}) {
      cases.push_back(with(base(fp8_a16), [&](Case& c) { c.w_encoding = encoding; }));
    }
    for (const Format format : {nvfp4_a16, mxfp4_a16, mxfp8_a16}) cases.push_back(base(format));
    for (const Format format : {int4, nvfp4_a16, mxfp4_a16, mxfp8_a16}) {
      cases.push_back(with(base(format), [](Case& c) { c.packed = false; }));
    }
  }
  for (const Format format : {nvfp4, mxfp4, mxfp8, int4_a8, mxfp4_a8}) {
    cases.push_back(with(dense(format, 128, 256, 512), [](Case& c) { c.packed = false; }));
  }
  return cases;
}

Cases nan_rows(bool /*small*/) {
  Cases cases;
  for (const Format format :
       {fp32, bf16, fp8_row, fp8_block, fp8_a16, int4, nvfp4_a16, mxfp8, mxfp8_a16, int4_a8, mxfp4_a8}) {
    cases.push_back(with(dense(format, 13, 144, 336), [](Case& c) { c.nan_row = 5; }));
  }
  return cases;
}

Cases zero_blocks(bool /*small*/) {
  Cases cases;
  for (const Format format : {fp8_tensor, fp8_row, fp8_block, int4, nvfp4, mxfp4, mxfp8, nvfp4_a16, mxfp4_a16}) {
    cases.push_back(with(dense(format, 16, 256, 256), [](Case& c) { c.data = Data::single_one; }));
  }
  return cases;
}

/// Before the tensor scales, these sums are in the millions.
Cases early_rounding(bool /*small*/) {
  Cases cases;
  for (const Format format : {nvfp4, nvfp4_a16, fp8_tensor, fp8_row, fp8_a16}) {
    cases.push_back(with(dense_case(format, 16, 128, 4096), [](Case& c) {
      c.out_type = DType::f16;
      if (is_weight_only(c.format)) c.activation_type = DType::f16;
    }));
  }
  // Before the bias, where rows are not whole vectors.
  const Case biased = with(dense_case(bf16, 23, 272, 1504), [](Case& c) { c.bias_type = DType::bf16; });
  cases.push_back(with(biased, [](Case& c) { c.x.offset = 2; }));
  cases.push_back(with(biased, [](Case& c) { c.out.padding = 2; }));
  cases.push_back(with(biased, [](Case& c) { c.n = 314; }));
  return cases;
}

Cases tiny_scales(bool /*small*/) {
  const Case base = with(dense(nvfp4_a16, 8, 256, 256), [](Case& c) {
    c.data = Data::every_scale;
    c.out_type = DType::f32;
  });
  Cases cases = {base, with(base, [](Case& c) { c.activation_type = DType::f16; }),
                 with(base, [](Case& c) { c.format = nvfp4; })};
  for (const int64_t m : {8, 100, 190, 250}) {
    for (const Format format : {mxfp4_a16, mxfp8_a16, mxfp4_a8}) {
      cases.push_back(with(base, [&](Case& c) {
        c.format = format;
        c.m = m;
      }));
    }
  }
  return cases;
}

Cases fp8_accumulation(bool small) {
  Cases cases;
  for (const Format format : {fp8_tensor, fp8_row, fp8_block, int4_a8, mxfp4_a8}) {
    cases.push_back(with(dense_case(format, 32, small ? 32 : 256, 32768), [](Case& c) { c.out_type = DType::f32; }));
  }
  return cases;
}

Cases split_k_tails(bool /*small*/) {
  Cases cases;
  for (const Format format : all_formats()) {
    cases.push_back(with(dense_case(format, 8, 128, 8256), [](Case& c) { c.data = Data::ones; }));
    cases.push_back(with(dense_case(format, 1, 64, 5008), [](Case& c) {
      c.data = Data::ones;
      c.out_type = DType::f32;
    }));
  }
  return cases;
}

/// Every case is run twice and must give the same bits; these are the shapes that tempt a kernel to use atomics.
Cases atomics(bool /*small*/) {
  return {dense(int4, 1, 512, 8192), dense(bf16, 1, 512, 8192), dense(fp8_block, 16, 128, 8192)};
}

Cases moving_workspace(bool /*small*/) {
  Cases cases;
  for (const Format format : {bf16, fp8_block, int4}) {
    cases.push_back(with(dense(format, 8, 128, 4096), [](Case& c) { c.concurrent = c.defaults_only = true; }));
  }
  return cases;
}

Cases modes(bool /*small*/) {
  Cases cases;
  for (const Format format : {bf16, fp8_tensor, fp8_block, int4}) {
    const Case base = dense(format, 20, 256, 2048);
    cases.push_back(with(base, [](Case& c) { c.options.constant_weights = true; }));
    cases.push_back(with(base, [](Case& c) { c.options.batch_invariant = true; }));
    if (multiplies_in_fp8(format)) cases.push_back(with(base, [](Case& c) { c.options.fast_accumulation = true; }));
  }
  return cases;
}

}  // namespace

std::span<const HazardKind> dense_hazards() {
  static constexpr auto kKinds = std::to_array<HazardKind>({{"row-counts", row_counts},
                                                            {"many-tiles", many_tiles},
                                                            {"empty-work", empty_work},
                                                            {"tail-tiles", tail_tiles},
                                                            {"odd-widths", odd_widths},
                                                            {"strided-views", strided_views},
                                                            {"transposes", transposes},
                                                            {"batches", batches},
                                                            {"output-types", output_types},
                                                            {"e5m2", e5m2},
                                                            {"weight-only", weight_only},
                                                            {"nan-rows", nan_rows},
                                                            {"zero-blocks", zero_blocks},
                                                            {"early-rounding", early_rounding},
                                                            {"tiny-scales", tiny_scales},
                                                            {"fp8-accumulation", fp8_accumulation},
                                                            {"split-k-tails", split_k_tails},
                                                            {"atomics", atomics},
                                                            {"moving-workspace", moving_workspace},
                                                            {"modes", modes}});
  return kKinds;
}

}  // namespace matmill::measure
