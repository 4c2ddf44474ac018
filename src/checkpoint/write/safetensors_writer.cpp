#include "checkpoint/write/safetensors_writer.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "checkpoint/safetensors.hpp"
#include "core/file.hpp"
#include "core/json.hpp"
#include "core/text.hpp"

namespace matmill::checkpoint {

std::int64_t PlannedArray::bytes() const {
  std::int64_t size = checkpoint::element_bytes(dtype);
  for (const std::int64_t extent : shape) size *= extent;
  return size;
}

SafetensorsWriter::SafetensorsWriter(std::string path, const std::vector<PlannedArray>& arrays)
    : path_(std::move(path)), header_(R"({"__metadata__":{"format":"pt"})") {
  std::int64_t end = 0;
  for (const int width : {8, 4, 2, 1}) {  // widest first, so that each is aligned
    for (const PlannedArray& array : arrays) {
      if (checkpoint::element_bytes(array.dtype) != width) continue;
      require(offsets_.emplace(array.name, end).second, "two tensors would be named {}", array.name);
      std::string shape;
      for (const std::int64_t extent : array.shape) shape += text("{}{}", shape.empty() ? "" : ",", extent);
      header_ += text(R"(,{}:{{"dtype":{},"shape":[{}],"data_offsets":[{},{}]}})", json_string(array.name),
                      json_string(array.dtype), shape, end, end + array.bytes());
      end += array.bytes();
    }
  }
  header_ += '}';
  const std::uint64_t size = (header_.size() + 7) / 8 * 8;
  header_.resize(size, ' ');
  header_.insert(0, reinterpret_cast<const char*>(&size), sizeof size);
  descriptor_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  check(descriptor_ >= 0);
}

SafetensorsWriter::~SafetensorsWriter() { close(descriptor_); }

void SafetensorsWriter::write(const PlannedArray& array, const void* data) {
  write_at(std::ssize(header_) + offsets_.at(array.name),
           {static_cast<const char*>(data), static_cast<std::size_t>(array.bytes())});
}

void SafetensorsWriter::finish() {
  write_at(0, header_);
  check(fsync(descriptor_) == 0);
}

void SafetensorsWriter::write_at(std::int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    check(written > 0);
    bytes.remove_prefix(static_cast<std::size_t>(written));
    offset += written;
  }
}

void SafetensorsWriter::check(bool worked) const {
  if (!worked) fail_to_write(path_, errno);
}

}  // namespace matmill::checkpoint
