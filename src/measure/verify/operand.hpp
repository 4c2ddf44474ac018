// A workload's input tensors: their layout, their contents and their copies.
#pragma once

#include <optional>
#include <vector>

#include "core/parts.hpp"
#include "matmill/quantize.hpp"
#include "measure/cases/case.hpp"
#include "measure/verify/memory.hpp"
#include "runtime/kernel.hpp"

namespace matmill::measure {

/// The description of such a tensor, with null pointers.
Tensor lay_out(const Storage& storage, Extents extents, const Layout& layout = {});

/// The bytes from a view's first element to the end of its last.
std::size_t span_bytes(const View& view, Extents extents);

struct Contents {
  Data data = Data::normal;
  uint64_t seed = 0;
  float deviation = 1;
};

/// A tensor and its copies, with each part in an allocation of its own.
class Operand {
 public:
  Operand(Memory& memory, const Tensor& description, const Layout& layout = {}, int copies = 1);

  [[nodiscard]] Tensor tensor(int copy = 0) const;

  /// Makes every byte NaN, padding included.
  void poison() const;
  /// Fills the first copy on the device, through the library's quantizer, and leaves NaN in its padding.
  void fill(const Contents& contents) const;
  /// Fills the first copy by quantizing `source`.
  void quantize_from(const Tensor& source, const QuantizeOptions& options = {}) const;
  /// `marked` has a flag for each row of each batch.
  void poison_rows(const std::vector<uint8_t>& marked) const { overwrite_rows(marked, false); }
  void clear_rows(const std::vector<uint8_t>& marked) const { overwrite_rows(marked, true); }
  void poison_row(int64_t row) const;
  /// `marked` has a flag for each column of a tensor of one batch. A scale goes once all its columns do.
  void poison_cols(const std::vector<uint8_t>& marked) const;
  /// Makes every copy equal to the first, bit for bit.
  void replicate() const;

  /// What fill() loads of the library's.
  [[nodiscard]] std::vector<KernelSpec> kernels() const;

 private:
  struct Part {
    DType type;
    std::byte* allocation;
    std::size_t bytes;  ///< of one copy
    std::size_t stride;
  };

  void overwrite_rows(const std::vector<uint8_t>& marked, bool zeros) const;
  void fill_with_ones() const;
  void spread_tensor_scales() const;
  void cycle_scale_codes() const;
  void raise_scales_of_zeros() const;

  Device device_;
  Tensor tensor_;
  int copies_;
  std::vector<Part> parts_;  ///< in the order of for_each_part()
};

/// What a call that quantizes `plain` as `how` says must multiply, made by a call of the quantizer.
Tensor quantized_like_the_call(Memory& memory, const Tensor& plain, const InputQuantization& how);
/// What that loads.
std::vector<KernelSpec> kernels_to_quantize(const Tensor& plain, const InputQuantization& how);

/// The same two for training's recipe.
Tensor cast_for_training(Memory& memory, const Tensor& plain);
std::vector<KernelSpec> kernels_to_cast(const Tensor& plain);

/// The weight of a case as the reference reads it, and the copies that candidates get, packed if the case says so.
class Weights {
 public:
  Weights(Memory& memory, const Case& spec, Extents extents, int copies);

  [[nodiscard]] Tensor canonical() const { return canonical_.tensor(); }
  [[nodiscard]] Tensor copy(int index) const { return (packed_ ? *packed_ : canonical_).tensor(index); }
  [[nodiscard]] std::vector<KernelSpec> kernels() const;

  void fill(const Contents& contents) const;
  /// In every copy of a weight that is not packed.
  void poison_cols(const std::vector<uint8_t>& marked) const {
    canonical_.poison_cols(marked);
    canonical_.replicate();
  }

 private:
  Device device_;
  Operand canonical_;
  std::optional<Operand> packed_;
};

}  // namespace matmill::measure
