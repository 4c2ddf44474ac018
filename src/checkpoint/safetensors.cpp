#include "checkpoint/safetensors.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <tuple>

#include "core/file.hpp"
#include "core/json.hpp"
#include "core/text.hpp"

namespace matmill::checkpoint {
namespace {

/// Read rather than mapped: a mapping of a file that is overwritten gives garbage, or SIGBUS.
class WatchedFile {
 public:
  explicit WatchedFile(const std::string& path) : path_(path), file_(path, O_RDONLY | O_NONBLOCK) {
    if (!file_.is_open()) fail_to_read(path, errno);
    opened_ = status();
    require(S_ISREG(opened_.st_mode), "{} is not a regular file", path);
  }

  [[nodiscard]] std::int64_t size() const { return opened_.st_size; }

  void read(std::int64_t offset, std::int64_t count, void* destination) const {
    std::int64_t done = 0;
    while (done < count) {
      const ssize_t got =
          pread(file_.descriptor(), static_cast<char*>(destination) + done, count - done, offset + done);
      if (got == 0) break;
      if (got < 0 && errno != EINTR) fail_to_read(path_, errno);
      if (got > 0) done += got;
    }
    const auto version = [](const struct stat& file) {
      return std::tuple(file.st_size, file.st_mtim.tv_sec, file.st_mtim.tv_nsec);
    };
    require(done == count && version(status()) == version(opened_), "{} has changed since it was opened; open it again",
            path_);
  }

  [[nodiscard]] std::string read(std::int64_t offset, std::int64_t count) const {
    std::string contents(count, '\0');
    read(offset, count, contents.data());
    return contents;
  }

 private:
  [[nodiscard]] struct stat status() const {
    struct stat now = {};
    if (fstat(file_.descriptor(), &now) != 0) fail_to_read(path_, errno);
    return now;
  }

  std::string path_;
  OpenFile file_;
  struct stat opened_ = {};
};

using Range = std::pair<std::int64_t, std::int64_t>;

Shape whole_numbers(const Json& list) {
  list.expect(list.is_list(), "it must be a list");
  Shape numbers;
  for (const Json& number : list.items()) numbers.push_back(number.integer());
  return numbers;
}

std::int64_t header_size(const WatchedFile& file, const std::string& path) {
  constexpr std::string_view kLfsPointer = "version https://git-lfs";
  const std::string start = file.read(0, std::min(file.size(), std::ssize(kLfsPointer)));
  require(start != kLfsPointer, "{} is a Git LFS pointer; fetch it with git lfs pull", path);
  std::uint64_t bytes = 0;
  require(start.size() >= sizeof bytes, "{} has {} bytes, too few for a safetensors file", path, file.size());
  std::memcpy(&bytes, start.data(), sizeof bytes);
  require(bytes <= file.size() - sizeof bytes,
          "{} has {} bytes but announces a header of {}; it is not a whole safetensors file", path, file.size(), bytes);
  require(bytes <= Json::kMostBytes, "{} has a header of {} bytes; the limit is 100 MB", path, bytes);
  return static_cast<std::int64_t>(bytes);
}

Range range_of(const Json& entry, std::int64_t size, std::int64_t data_bytes, std::string_view where) {
  const Shape offsets = whole_numbers(entry["data_offsets"]);
  require(offsets.size() == 2 && offsets[0] <= offsets[1], "{} needs data_offsets with a start and an end", where);
  require(offsets[1] <= data_bytes, "{} ends at byte {} of {}; the file may be cut short, so fetch it again", where,
          offsets[1], data_bytes);
  require(offsets[1] - offsets[0] == size, "{} has {} bytes, but its shape needs {}", where, offsets[1] - offsets[0],
          size);
  return {offsets[0], offsets[1]};
}

/// Without overlaps, a small file cannot pose as a large model.
void require_exact_cover(std::vector<Range> ranges, std::int64_t data_bytes, const std::string& path) {
  ranges.emplace_back(data_bytes, data_bytes);
  std::sort(ranges.begin(), ranges.end());
  std::int64_t covered = 0;
  for (const auto& [start, end] : ranges) {
    require(start == covered, "{} is damaged: its tensors {} at byte {} of the data", path,
            start < covered ? "overlap" : "leave a gap", std::min(start, covered));
    covered = end;
  }
}

}  // namespace

Arrays open_safetensors(const std::string& path) {
  const auto file = std::make_shared<const WatchedFile>(path);
  const std::int64_t header_bytes = header_size(*file, path);
  const Json header = Json::parse(file->read(8, header_bytes), "the header of " + path);
  header.expect(header.is_object(), "it must be a JSON object");
  const std::int64_t data_start = 8 + header_bytes;
  const std::int64_t data_bytes = file->size() - data_start;
  Arrays arrays;
  std::vector<Range> ranges;
  for (const std::string& name : header.keys()) {
    if (name == "__metadata__") continue;
    const Json entry = header[name];
    const std::string where = text("{} in {}", name, path);
    StoredArray& array = arrays[name];
    array.dtype = entry["dtype"].string();
    array.shape = whole_numbers(entry["shape"]);
    array.size = array_bytes(array.dtype, array.shape, where);
    ranges.push_back(range_of(entry, array.size, data_bytes, where));
    array.copy_to = [file, offset = data_start + ranges.back().first, size = array.size](void* destination) {
      file->read(offset, size, destination);
    };
    array.file = path.substr(path.rfind('/') + 1);
  }
  require_exact_cover(std::move(ranges), data_bytes, path);
  return arrays;
}

}  // namespace matmill::checkpoint
