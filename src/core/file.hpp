// Whole files, and the environment.
#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace matmill {

/// Owns a descriptor. If opening fails, errno says why.
class OpenFile {
 public:
  explicit OpenFile(int descriptor) : descriptor_(descriptor) {}
  OpenFile(const std::string& path, int flags, mode_t mode = 0);
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile();

  [[nodiscard]] bool is_open() const { return descriptor_ >= 0; }
  [[nodiscard]] int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

/// Writes to a temporary name beside `path`, syncs and renames, so that a reader sees the old file or the new one.
/// Follows a symbolic link and keeps an existing file's permissions. Writes straight to a device or a pipe, and adds to
/// the file that standard output or error goes to. Throws as fail_to_write() does.
void write_file_atomically(const std::string& path, std::string_view contents);

/// Atomically takes the place of whatever has this name, be it a link. The new file has the permissions of `like`, or
/// else `mode` less the umask. Throws as fail_to_write() does.
void replace_file(const std::string& path, std::string_view contents, mode_t mode, const struct stat* like = nullptr);

/// Writes a new file that only this user can read, and returns its name: `path`, random letters and `suffix`.
std::string write_private_file(std::string path, std::string_view suffix, std::string_view contents);

/// False, with errno set, if not all was written.
bool write_all(int descriptor, std::string_view contents);

/// Where a symbolic link leads, whether or not a file is there. Any other path leads to itself.
std::string link_target(const std::string& path);

/// Whether anyone but this user and root can change it.
bool others_can_write(const struct stat& file);

/// Throws the system's reason for `error`: as ErrorCode::unavailable if room ran out, and else as invalid_argument.
[[noreturn]] void fail_to_write(const std::string& path, int error);

/// Throws invalid_argument with the system's reason for `error`.
[[noreturn]] void fail_to_read(const std::string& path, int error);

/// Empty, with errno set, if the file cannot be read; EFBIG if it has more than `most_bytes`.
std::optional<std::string> read_whole_file(const std::string& path, std::size_t most_bytes = std::size_t{1} << 30);

/// Empty also for a link, and for a file that others can write.
std::optional<std::string> read_own_file(const std::string& path);

/// The descriptor of standard output or error, if it goes to this file.
std::optional<int> standard_stream_of(const std::string& path);

/// Whether both paths lead to one existing file.
bool is_same_file(const std::string& a, const std::string& b);

/// An environment variable, or "" if it is not set.
std::string environment(const char* variable);

/// Whether a variable is set to something other than "" or "0".
bool environment_flag(const char* variable);

}  // namespace matmill
