#include <algorithm>
#include <array>
#include <cmath>

#include "core/parts.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"

namespace matmill {
namespace {

/// Keeps every offset in bits, and every padded size in bytes, inside 63 bits.
constexpr int64_t kMaxElements = int64_t{1} << 48;
constexpr std::uintptr_t kPackedAlignment = 16;

struct Axis {
  int64_t stride;
  int64_t size;
};

std::array<Axis, 3> axes_of(const View& view, Extents extents) {
  return {{{view.batch_stride, extents.batches}, {view.row_stride, extents.rows}, {view.col_stride, extents.cols}}};
}

bool product_fits(int64_t a, int64_t b, int64_t& product) {
  return !__builtin_mul_overflow(a, b, &product) && product <= kMaxElements;
}

void validate_types(const Tensor& tensor, std::string_view role) {
  const auto expect = [&](std::string_view part, const View& view, uint32_t types) {
    if (contains(types, view.type)) return;
    fail(ErrorCode::invalid_argument, "{} has {} of type {}; the {} encoding needs {}", role, part, name(view.type),
         name(tensor.encoding), alternatives<DType>(types));
  };
  const EncodingTraits encoding = traits(tensor.encoding);
  expect("values", tensor.values, encoding.value_types);
  if (encoding.scale_types != 0) expect("scales", tensor.scales, encoding.scale_types);
  if (has_zero_points(tensor)) expect("zero points", tensor.zero_points, kSetOf<DType::u8>);
  if (has_tensor_scale(tensor.encoding)) expect("a tensor scale", tensor.tensor_scale, kSetOf<DType::f32>);
}

void validate_settings(const Tensor& tensor, std::string_view role) {
  if (traits(tensor.encoding).grouped) {
    const int size = tensor.group_size;
    require(size == 0 || size == 32 || size == 64 || size == 128,
            "{} has group size {}; {} takes 32, 64, 128, or 0 for a whole row", role, size, name(tensor.encoding));
  }
  if (has_tensor_scale(tensor.encoding)) {
    require(std::isfinite(tensor.tensor_divisor) && tensor.tensor_divisor > 0,
            "{} has tensor divisor {}; it must be finite and positive (1 if there is none)", role,
            tensor.tensor_divisor);
  }
  require(!tensor.tensor_scale_per_row || has_tensor_scale(tensor.encoding),
          "{} is {} and has tensor_scale_per_row set; only nvfp4 has a tensor scale", role, name(tensor.encoding));
  if (tensor.packed) {
    require(traits(tensor.encoding).packs,
            "{} is {} and marked packed; only 4-bit and mxfp8 weights have a packed layout", role,
            name(tensor.encoding));
    require(is_aligned(tensor.values.data, kPackedAlignment),
            "{} is packed at address {}; packed weights need a multiple of {} bytes", role, tensor.values.data,
            kPackedAlignment);
  }
}

bool overlaps_itself(const View& view, Extents extents) {
  if (extents.empty()) return false;
  auto axes = axes_of(view, extents);
  std::ranges::sort(axes, {}, &Axis::stride);
  int64_t reach = 0;
  for (const Axis& axis : axes) {
    if (axis.size > 1 && axis.stride <= reach) return true;
    reach += axis.stride * (axis.size - 1);
  }
  return false;
}

}  // namespace

void validate_extents(Extents extents, std::string_view role) {
  const auto [batches, rows, cols] = extents;
  require(batches >= 0 && rows >= 0 && cols >= 0, "{} has shape [{}, {}, {}]; sizes cannot be negative", role, batches,
          rows, cols);
  int64_t count = 0;
  require(product_fits(greater<int64_t>(batches, 1), greater<int64_t>(rows, 1), count) &&
              product_fits(count, greater<int64_t>(cols, 1), count),
          "{} has shape [{}, {}, {}]; a tensor holds at most 2^48 elements", role, batches, rows, cols);
}

void validate_view(const View& view, Extents extents, PartName name) {
  const auto reject_strides = [&](std::string_view rule) {
    fail(ErrorCode::invalid_argument, "{} has {} with strides [{}, {}, {}]; {}", name.role, name.part,
         view.batch_stride, view.row_stride, view.col_stride, rule);
  };
  for (const Axis& axis : axes_of(view, extents)) {
    int64_t reach = 0;
    if (axis.stride < 0) reject_strides("strides cannot be negative, so copy a reversed view first");
    if (!product_fits(axis.stride, greater<int64_t>(axis.size - 1, 1), reach)) {
      reject_strides("no axis may reach past 2^48 elements");
    }
  }
  const int bits = bits_of(view.type);
  if (bits == 4 && (view.col_stride != 1 || view.row_stride % 2 != 0 || view.batch_stride % 2 != 0)) {
    reject_strides("4-bit elements need column stride 1 and even row and batch strides");
  }
  if (bits > 8 && !is_aligned(view.data, bits / 8)) {
    fail(ErrorCode::invalid_argument, "{} has {} at address {}; {} elements need a multiple of {} bytes", name.role,
         name.part, view.data, matmill::name(view.type), bits / 8);
  }
}

void validate(const Tensor& tensor, std::string_view role) {
  require(traits(tensor.encoding).name != nullptr, "{} has encoding {}, which names none", role,
          static_cast<int>(tensor.encoding));
  validate_extents(extents_of(tensor), role);
  validate_types(tensor, role);
  validate_settings(tensor, role);
  for_each_part(tensor, [&](const View& view, Extents extents, std::string_view part) {
    if (!tensor.packed || &view != &tensor.values) validate_view(view, extents, {role, part});
  });
}

void validate_writable(const Tensor& tensor, std::string_view role) {
  for_each_part(tensor, [&](const View& view, Extents extents, std::string_view part) {
    if (tensor.packed && &view == &tensor.values) return;
    require(!overlaps_itself(view, extents),
            "{} has {} of shape [{}, {}, {}] with strides [{}, {}, {}], which overlap; each needs its own address",
            role, part, extents.batches, extents.rows, extents.cols, view.batch_stride, view.row_stride,
            view.col_stride);
  });
}

void require_data(const Tensor& tensor, std::string_view role) {
  for_each_part(tensor, [&](const View& view, Extents extents, std::string_view part) {
    require(view.data != nullptr || extents.empty(), "{} has a null pointer for its {}; only an empty part may be null",
            role, part);
  });
}

}  // namespace matmill
