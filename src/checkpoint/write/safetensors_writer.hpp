// Writing a safetensors file one array at a time.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace matmill::checkpoint {

struct PlannedArray {
  std::string name;
  std::string dtype;
  std::vector<std::int64_t> shape;

  [[nodiscard]] std::int64_t bytes() const;
};

/// Writes in place, so `path` belongs in a temporary folder. Throws Error with the system's reason.
class SafetensorsWriter {
 public:
  SafetensorsWriter(std::string path, const std::vector<PlannedArray>& arrays);
  SafetensorsWriter(const SafetensorsWriter&) = delete;
  SafetensorsWriter& operator=(const SafetensorsWriter&) = delete;
  ~SafetensorsWriter();

  /// In any order. `data` has as many bytes as were planned.
  void write(const PlannedArray& array, const void* data);
  void finish();

 private:
  void write_at(std::int64_t offset, std::string_view bytes);
  void check(bool worked) const;

  std::string path_;
  std::string header_;
  std::map<std::string, std::int64_t> offsets_;
  int descriptor_ = -1;
};

}  // namespace matmill::checkpoint
