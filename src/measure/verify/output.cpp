#include "measure/verify/output.hpp"

#include <cmath>

#include "core/text.hpp"

namespace matmill::measure {
namespace {

constexpr int64_t kGuardBytes = 16384;
constexpr int64_t kWordBytes = sizeof(uint64_t);

Tensor scale_shape(const Tensor& tensor) {
  return describe({}, tensor.batches, scale_rows(tensor), scale_cols(tensor));
}

}  // namespace

Verdict verdict_of(const kernels::Tally& tally, const Tensor& judged) {
  const int64_t count = element_count(judged);
  Verdict verdict;
  verdict.relative_error = tally.squared_error == 0 ? 0 : std::sqrt(tally.squared_error / tally.squared_norm);
  verdict.mean_squared_error = count == 0 ? 0 : tally.squared_error / static_cast<double>(count);
  verdict.worst_share = tally.worst_share;
  verdict.checksum = tally.checksum;
  if (tally.bad > 0) {
    const kernels::Position at = kernels::position_of(tally.first_bad, judged.rows, judged.cols);
    verdict.fault = text("{} of {} elements are wrong, first [{}, {}, {}]: got {:.7g}, expected {:.7g} within {:.2g}",
                         tally.bad, count, at.batch, at.row, at.col, tally.got, tally.expected, tally.allowed);
    if (std::isfinite(verdict.relative_error)) verdict.fault += text("; error {:.1e}", verdict.relative_error);
  }
  return verdict;
}

GuardedOutput::GuardedOutput(Memory& memory, const Storage& storage, Extents extents, const Layout& layout)
    : device_(memory.device()),
      tensor_(lay_out(storage, extents, layout)),
      lead_bytes_(kGuardBytes + layout.offset * bits_of(tensor_.values.type) / 8),
      tally_(device_) {
  const auto span = static_cast<int64_t>(span_bytes(tensor_.values, extents));
  if (span == 0) return;
  // Any scales come after the values' guard band, and have their own.
  const int64_t values_end = round_up(lead_bytes_ + span + kGuardBytes, kGuardBytes);
  const bool has_scales = storage.encoding != Encoding::plain;
  const auto scale_span = static_cast<int64_t>(span_bytes(tensor_.scales, extents_of(scale_shape(tensor_))));
  word_count_ =
      ceil_div(has_scales ? values_end + scale_span + kGuardBytes : lead_bytes_ + span + kGuardBytes, kWordBytes);
  words_ = memory.take<uint64_t>(word_count_);
  tensor_.values.data = reinterpret_cast<std::byte*>(words_) + lead_bytes_;
  if (has_scales) tensor_.scales.data = reinterpret_cast<std::byte*>(words_) + values_end;
}

void GuardedOutput::poison() const {
  if (words_ != nullptr) fill_bytes(device_, words_, kernels::kPoisonByte, word_count_ * kWordBytes);
}

Verdict GuardedOutput::verify(const kernels::Expected& expected, const kernels::RowState* rows, const Bound& arithmetic,
                              const Bound& rounding) {
  Verdict verdict = verdict_of(
      tally_(element_count(tensor_), kernels::Compare{tensor_, expected, rows, arithmetic, rounding}), tensor_);
  if (tensor_.encoding == Encoding::fp8_group) {
    const Tensor scales = scale_shape(tensor_);
    const kernels::CompareGroupScales step{tensor_, expected, rows, arithmetic};
    const Verdict of_scales = verdict_of(tally_(element_count(scales), step), scales);
    if (!of_scales.ok()) verdict.fault += text("{}among the scales, {}", verdict.ok() ? "" : "; ", of_scales.fault);
  }
  const kernels::Tally strays = tally_(word_count_, kernels::FindStrays{words_});
  if (strays.bad > 0) {
    verdict.fault += text("{}{} 8-byte words outside the result were written, first at byte {} from the output's start",
                          verdict.ok() ? "" : "; ", strays.bad, strays.first_bad * kWordBytes - lead_bytes_);
  }
  return verdict;
}

}  // namespace matmill::measure
