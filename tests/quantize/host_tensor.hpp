// Tensors that own their memory, and data to fill them with.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <span>

#include "kernels/elements.cuh"
#include "matmill/quantize.hpp"
#include "runtime/gpu.hpp"

namespace matmill {

/// All parts lie in one buffer, which starts out as filler, so equal buffers also mean that no gap was written.
class HostTensor {
 public:
  static constexpr uint8_t kFiller = 0xA5;

  explicit HostTensor(const Tensor& description)
      : buffer_(Device::cpu(), storage_bytes(description) + 1), tensor_(place(description, buffer_.data())) {
    std::ranges::fill(bytes(), kFiller);
  }

  operator const Tensor&() const { return tensor_; }  // NOLINT(google-explicit-constructor)
  const Tensor* operator->() const { return &tensor_; }
  [[nodiscard]] const Tensor& description() const { return tensor_; }
  [[nodiscard]] std::span<uint8_t> bytes() const { return {static_cast<uint8_t*>(buffer_.data()), buffer_.size()}; }

  [[nodiscard]] float at(int64_t batch, int64_t row, int64_t col) const {
    return decode_element<float>(tensor_, batch, row, col);
  }
  void set(int64_t batch, int64_t row, int64_t col, float value) const {
    store_float(tensor_.values, batch, row, col, value);
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (int64_t batch = 0; batch < tensor_.batches; ++batch) {
      for (int64_t row = 0; row < tensor_.rows; ++row) {
        for (int64_t col = 0; col < tensor_.cols; ++col) visit(batch, row, col);
      }
    }
  }

 private:
  Buffer buffer_;
  Tensor tensor_;
};

inline Tensor plain(DType type, int64_t batches, int64_t rows, int64_t cols) {
  return describe({.type = type}, batches, rows, cols);
}

inline Tensor column_major(const Tensor& tensor) {
  return transposed(plain(tensor.values.type, tensor.batches, tensor.cols, tensor.rows));
}

inline HostTensor normal_values(const Tensor& description, unsigned seed = 1) {
  HostTensor tensor(description);
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  tensor.for_each([&](int64_t batch, int64_t row, int64_t col) { tensor.set(batch, row, col, normal(random)); });
  return tensor;
}

inline QuantizeOptions with_rule(ScaleRule rule) {
  QuantizeOptions options;
  options.scale_rule = rule;
  return options;
}

inline HostTensor quantized(const Tensor& source, const Storage& storage, const QuantizeOptions& options = {}) {
  HostTensor target(describe_quantized(storage, source, options));
  quantize(Device::cpu(), source, target, options);
  return target;
}

inline HostTensor packed_copy(const Tensor& source) {
  HostTensor target(describe_packed(source));
  pack(Device::cpu(), source, target);
  return target;
}

inline testing::AssertionResult same_bytes(std::span<const uint8_t> got, std::span<const uint8_t> expected) {
  if (got.size() != expected.size())
    return testing::AssertionFailure() << got.size() << " bytes, not " << expected.size();
  const auto first = static_cast<std::size_t>(std::ranges::mismatch(got, expected).in1 - got.begin());
  if (first == got.size()) return testing::AssertionSuccess();
  int differing = 0;
  for (std::size_t i = first; i < got.size(); ++i) differing += got[i] != expected[i] ? 1 : 0;
  return testing::AssertionFailure() << differing << " of " << got.size() << " bytes differ; byte " << first << " is "
                                     << int{got[first]} << ", not " << int{expected[first]};
}

inline std::vector<Storage> quantized_storages() {
  return {{.encoding = Encoding::fp8_tensor},
          {.encoding = Encoding::fp8_row},
          {.encoding = Encoding::fp8_group},
          {.encoding = Encoding::fp8_block},
          {.encoding = Encoding::fp8_tensor, .fp8_type = DType::e5m2},
          {.encoding = Encoding::fp8_group, .fp8_type = DType::e5m2},
          {.encoding = Encoding::int4},
          {.encoding = Encoding::int4, .type = DType::f16, .group_size = 32, .asymmetric = true},
          {.encoding = Encoding::int4, .type = DType::f16, .group_size = 64},
          {.encoding = Encoding::int4, .group_size = 0, .asymmetric = true},
          {.encoding = Encoding::nvfp4},
          {.encoding = Encoding::mxfp4},
          {.encoding = Encoding::mxfp8},
          {.encoding = Encoding::mxfp8, .fp8_type = DType::e5m2}};
}

inline testing::Message describe_for_failure(const Tensor& tensor) {
  return testing::Message() << name(tensor.encoding) << " (" << name(tensor.values.type) << ", group "
                            << tensor.group_size << (tensor.packed ? ", packed" : "") << ") " << tensor.batches << "x"
                            << tensor.rows << "x" << tensor.cols << " with strides " << tensor.values.row_stride << ", "
                            << tensor.values.col_stride;
}

}  // namespace matmill
