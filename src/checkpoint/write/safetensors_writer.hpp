// Writing a safetensors file one array at a time.
#pragma once

#include "checkpoint/stored_array.hpp"
#include "core/file.hpp"

namespace matmill::checkpoint {

struct PlannedArray {
  std::string name;
  std::string dtype;
  Shape shape;

  [[nodiscard]] std::int64_t bytes() const { return array_bytes(dtype, shape, name); }
};

/// Writes in place, so `path` belongs in a temporary folder. Throws Error with the system's reason.
class SafetensorsWriter {
 public:
  SafetensorsWriter(std::string path, std::vector<PlannedArray> arrays);

  /// In any order. `data` has as many bytes as were planned.
  void write(const PlannedArray& array, const void* data);
  void finish();

 private:
  void write_at(std::int64_t offset, std::string_view bytes);
  void check(bool worked) const;

  std::string path_;
  OpenFile file_;
  std::string header_;
  std::map<std::string, std::int64_t> offsets_;
};

}  // namespace matmill::checkpoint
