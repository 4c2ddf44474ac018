#include "core/overlap.hpp"

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "core/text.hpp"
#include "kernels/packed_layout.cuh"

namespace matmill {
namespace {

using Axis = Footprint::Axis;

/// Slices of one buffer take about ten.
constexpr int kMostSteps = 1 << 16;

/// Whether `distance` is a sum of indices times strides, which fall from axis to axis. Also true once `steps` run out.
bool is_reachable(std::span<const Axis> axes, int64_t distance, int& steps) {
  if (axes.empty()) return distance == 0;
  const auto [stride, last] = axes.front();
  int64_t common = stride;
  int64_t reach_of_rest = 0;
  for (const Axis& axis : axes.subspan(1)) {
    common = std::gcd(common, axis.stride);
    reach_of_rest += axis.stride * axis.last;
  }
  if (distance % common != 0) return false;
  const int64_t least = ceil_div(std::max<int64_t>(distance - reach_of_rest, 0), stride);
  for (int64_t index = std::min(last, distance / stride); index >= least; --index) {
    if (--steps < 0 || is_reachable(axes.subspan(1), distance - index * stride, steps)) return true;
  }
  return false;
}

Footprint spanning(const void* data, const std::array<Axis, 4>& axes) {
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  std::uintptr_t end = start + 1;
  for (const Axis& axis : axes) end += axis.stride * axis.last;
  return {start, end, axes};
}

template <class Visit>
void for_each_footprint(const Tensor& tensor, Visit visit) {
  for_each_part(tensor, [&](const View& view, Extents extents, std::string_view part) {
    const bool slabs = tensor.packed && &view == &tensor.values;
    visit(slabs ? Footprint::of(view.data, packed::total_bytes(tensor)) : Footprint::of(view, extents), part);
  });
}

}  // namespace

Footprint Footprint::of(const View& view, Extents extents) {
  if (view.data == nullptr || extents.empty()) return {};
  const int bits = bits_of(view.type);
  const auto axis = [&](int64_t stride, int64_t size) { return Axis{size > 1 ? stride * bits / 8 : 0, size - 1}; };
  const Axis columns = bits < 8 ? Axis{1, (extents.cols - 1) * bits / 8} : axis(view.col_stride, extents.cols);
  return spanning(view.data, {axis(view.batch_stride, extents.batches), axis(view.row_stride, extents.rows), columns,
                              Axis{1, (bits - 1) / 8}});
}

Footprint Footprint::of(const void* data, int64_t bytes) {
  return data == nullptr || bytes == 0 ? Footprint{} : spanning(data, {Axis{1, bytes - 1}});
}

bool overlap(const Footprint& a, const Footprint& b) {
  if (a.end <= b.start || b.end <= a.start) return false;
  // Counting b's indices back from its last byte makes every term positive, and lets equal strides merge.
  std::vector<Axis> axes;
  for (const Footprint* footprint : {&a, &b}) {
    for (const Axis& axis : footprint->axes) {
      if (axis.stride == 0 || axis.last == 0) continue;
      const auto same = std::ranges::find(axes, axis.stride, &Axis::stride);
      if (same == axes.end()) {
        axes.push_back(axis);
      } else {
        same->last += axis.last;
      }
    }
  }
  std::ranges::sort(axes, std::greater{}, &Axis::stride);
  int steps = kMostSteps;
  return is_reachable(axes, static_cast<int64_t>(b.end - 1 - a.start), steps);
}

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): parts past count_ are never read
Output::Output(const Tensor& tensor, std::string_view role) : role_(role) {
  for_each_footprint(tensor, [&](const Footprint& footprint, std::string_view part) {
    require_apart(footprint, {role, part});
    parts_.at(count_++) = {footprint, part};
  });
}

void Output::require_apart(const Tensor& input, std::string_view role) const {
  for_each_footprint(input, [&](const Footprint& footprint, std::string_view part) {
    require_apart(footprint, {role, part});
  });
}

void Output::require_apart_or_same(const Tensor& source, std::string_view role) const {
  for_each_footprint(source, [&](const Footprint& footprint, std::string_view part) {
    require_apart(footprint, {role, part}, /*may_be_same=*/true);
  });
}

void Output::require_apart(const View& input, Extents extents, std::string_view role) const {
  require_apart(Footprint::of(input, extents), {role, "values"});
}

void Output::require_apart(const Footprint& input, PartName name, bool may_be_same) const {
  for (const Part& part : std::span(parts_).first(count_)) {
    if (may_be_same && part.name == name.part && part.footprint == input) continue;
    require(!overlap(part.footprint, input),
            "the {} of {} (at {:#x}) overlap the {} of {} (at {:#x}); what a call writes needs memory of its own",
            part.name, role_, part.footprint.start, name.part, name.role, input.start);
  }
}

}  // namespace matmill
