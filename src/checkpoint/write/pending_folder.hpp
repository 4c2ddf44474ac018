#pragma once

#include <filesystem>
#include <string>

namespace matmill::checkpoint {

/// A folder of files that appear at `path` on commit(), and otherwise disappear. Throws Error or filesystem_error.
class PendingFolder {
 public:
  /// `path` is missing or an empty folder.
  explicit PendingFolder(const std::string& path);
  PendingFolder(const PendingFolder&) = delete;
  PendingFolder& operator=(const PendingFolder&) = delete;
  ~PendingFolder();

  std::string operator/(const std::string& name) const { return temporary_ / name; }

  /// The file `last` appears only after all others. If this fails, the files are kept, and the error says where.
  void commit(const std::string& last);

 private:
  std::filesystem::path path_;
  std::filesystem::path temporary_;
  bool is_kept_ = false;
};

}  // namespace matmill::checkpoint
