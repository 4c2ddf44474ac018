#include "checkpoint/write/safetensors_writer.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "core/json.hpp"
#include "core/text.hpp"

namespace matmill::checkpoint {

SafetensorsWriter::SafetensorsWriter(std::string path, std::vector<PlannedArray> arrays)
    : path_(std::move(path)), file_(path_, O_WRONLY | O_CREAT | O_EXCL, 0666) {
  check(file_.is_open());
  // Widest first, so that each is aligned.
  std::ranges::stable_sort(arrays, std::greater(), [](const PlannedArray& array) { return element_bits(array.dtype); });
  Json::Members entries = {{"__metadata__", Json::object({{"format", "pt"}})}};
  std::int64_t end = 0;
  for (const PlannedArray& array : arrays) {
    require(offsets_.emplace(array.name, end).second, "two tensors would be named {}", array.name);
    entries.emplace_back(array.name, Json::object({{"dtype", array.dtype},
                                                   {"shape", Json::list({array.shape.begin(), array.shape.end()})},
                                                   {"data_offsets", Json::list({end, end + array.bytes()})}}));
    end += array.bytes();
  }
  header_ = Json::object(entries).dump();
  const std::uint64_t size = (header_.size() + 7) / 8 * 8;
  header_.resize(size, ' ');
  header_.insert(0, reinterpret_cast<const char*>(&size), sizeof size);
}

void SafetensorsWriter::write(const PlannedArray& array, const void* data) {
  write_at(std::ssize(header_) + offsets_.at(array.name),
           {static_cast<const char*>(data), static_cast<std::size_t>(array.bytes())});
}

void SafetensorsWriter::finish() {
  write_at(0, header_);
  check(fsync(file_.descriptor()) == 0);
}

void SafetensorsWriter::write_at(std::int64_t offset, std::string_view bytes) {
  check(lseek(file_.descriptor(), offset, SEEK_SET) == offset && write_all(file_.descriptor(), bytes));
}

void SafetensorsWriter::check(bool worked) const {
  if (!worked) fail_to_write(path_, errno);
}

}  // namespace matmill::checkpoint
