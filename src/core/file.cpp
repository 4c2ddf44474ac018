#include "core/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "core/text.hpp"

namespace matmill {
namespace {

std::optional<std::string> read_all(int descriptor, std::size_t most_bytes) {
  std::string contents;
  std::array<char, 16384> chunk{};
  while (contents.size() <= most_bytes) {
    const ssize_t count = read(descriptor, chunk.data(), chunk.size());
    if (count == 0) return contents;
    if (count > 0) contents.append(chunk.data(), static_cast<std::size_t>(count));
    if (count < 0 && errno != EINTR) return std::nullopt;
  }
  errno = EFBIG;
  return std::nullopt;
}

/// Only root can keep another user's file theirs. A group that cannot be kept passes its rights to no other.
void copy_permissions(const struct stat& from, int descriptor) {
  const bool keeps_group = fchown(descriptor, geteuid() == 0 ? from.st_uid : geteuid(), from.st_gid) == 0;
  fchmod(descriptor, from.st_mode & (keeps_group ? 0777U : 0707U));
}

bool is_same(const struct stat& a, const struct stat& b) { return a.st_dev == b.st_dev && a.st_ino == b.st_ino; }

}  // namespace

OpenFile::OpenFile(const std::string& path, int flags, mode_t mode)
    : descriptor_(open(path.c_str(), flags | O_CLOEXEC, mode)) {}

OpenFile::~OpenFile() {
  const int error = errno;
  if (is_open()) close(descriptor_);
  errno = error;
}

bool write_all(int descriptor, std::string_view contents) {
  while (descriptor >= 0 && !contents.empty()) {
    const ssize_t written = write(descriptor, contents.data(), contents.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) contents.remove_prefix(static_cast<std::size_t>(written));
  }
  return descriptor >= 0;
}

void fail_to_write(const std::string& path, int error) {
  const bool lacks_room = error == ENOSPC || error == EDQUOT || error == EFBIG;
  fail(lacks_room ? ErrorCode::unavailable : ErrorCode::invalid_argument, "cannot write {}: {}", path,
       std::generic_category().message(error));
}

void fail_to_read(const std::string& path, int error) {
  fail(ErrorCode::invalid_argument, "cannot read {}: {}", path, std::generic_category().message(error));
}

bool is_same_file(const std::string& a, const std::string& b) {
  struct stat first = {};
  struct stat second = {};
  return stat(a.c_str(), &first) == 0 && stat(b.c_str(), &second) == 0 && is_same(first, second);
}

std::optional<int> standard_stream_of(const std::string& path) {
  struct stat file = {};
  struct stat stream = {};
  for (const int descriptor : {STDOUT_FILENO, STDERR_FILENO}) {
    if (stat(path.c_str(), &file) == 0 && fstat(descriptor, &stream) == 0 && is_same(file, stream)) return descriptor;
  }
  return std::nullopt;
}

void replace_file(const std::string& path, std::string_view contents, mode_t mode, const struct stat* like) {
  // mkstemp's file would ignore the umask. In a private folder it can have its final mode from the start.
  std::string folder = path + ".tmp-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) fail_to_write(path, errno);
  const std::string temporary = folder + "/unfinished";
  const OpenFile file(temporary, O_WRONLY | O_CREAT, mode);
  if (like != nullptr) copy_permissions(*like, file.descriptor());
  const bool is_done = write_all(file.descriptor(), contents) && fsync(file.descriptor()) == 0 &&
                       rename(temporary.c_str(), path.c_str()) == 0;
  const int error = errno;
  unlink(temporary.c_str());
  rmdir(folder.c_str());
  if (!is_done) fail_to_write(path, error);
}

void write_file_atomically(const std::string& path, std::string_view contents) {
  if (const std::optional<int> stream = standard_stream_of(path)) {
    if (!write_all(*stream, contents)) fail_to_write(path, errno);
    return;
  }
  struct stat existing = {};
  const bool exists = stat(path.c_str(), &existing) == 0;
  if (!exists && errno != ENOENT) fail_to_write(path, errno);
  if (exists && !S_ISREG(existing.st_mode)) {
    if (!write_all(OpenFile(path, O_WRONLY).descriptor(), contents)) fail_to_write(path, errno);
    return;
  }
  replace_file(link_target(path), contents, 0666, exists ? &existing : nullptr);
}

std::string write_private_file(std::string path, std::string_view suffix, std::string_view contents) {
  path.append("XXXXXX").append(suffix);
  const OpenFile file(mkostemps(path.data(), static_cast<int>(suffix.size()), O_CLOEXEC));
  if (write_all(file.descriptor(), contents)) return path;
  const int error = errno;
  if (file.is_open()) unlink(path.c_str());
  fail_to_write(path, error);
}

std::string link_target(const std::string& path) {
  constexpr int kMostLinks = 40;  // Linux's own limit
  std::filesystem::path target = path;
  std::error_code error;
  for (int links = 0; links < kMostLinks && is_symlink(target, error); ++links) {
    target = target.parent_path() / read_symlink(target, error);
  }
  return target;
}

bool others_can_write(const struct stat& file) {
  return (file.st_uid != geteuid() && file.st_uid != 0) || (file.st_mode & (S_IWGRP | S_IWOTH)) != 0;
}

std::optional<std::string> read_whole_file(const std::string& path, std::size_t most_bytes) {
  const OpenFile file(path, O_RDONLY);
  return file.is_open() ? read_all(file.descriptor(), most_bytes) : std::nullopt;
}

std::optional<std::string> read_own_file(const std::string& path) {
  const OpenFile file(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
  struct stat status = {};
  if (fstat(file.descriptor(), &status) != 0 || others_can_write(status)) return std::nullopt;
  return read_all(file.descriptor(), static_cast<std::size_t>(status.st_size));
}

std::string environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

bool environment_flag(const char* variable) {
  const std::string value = environment(variable);
  return !value.empty() && value != "0";
}

}  // namespace matmill
