#pragma once

#include <filesystem>
#include <string>

namespace matmill::checkpoint {

/// A folder of files that appear at `path` on commit(), and otherwise disappear. Until then only this user can read
/// them. Throws Error or filesystem_error.
class PendingFolder {
 public:
  /// `path` is missing or an empty folder. Those who cannot enter the folder `origin` get no right to the files.
  PendingFolder(const std::string& path, std::filesystem::path origin);
  PendingFolder(const PendingFolder&) = delete;
  PendingFolder& operator=(const PendingFolder&) = delete;
  ~PendingFolder();

  std::string operator/(const std::string& name) const { return contents_ / name; }

  /// Takes from a finished file whatever rights others lack to the origin's file `source`.
  void inherit_mode(const std::string& name, const std::string& source) const;

  /// The file `last` appears only after all others. If this fails, the files are kept, and the error says where.
  void commit(const std::string& last);

 private:
  std::filesystem::path path_;
  std::filesystem::path origin_;
  std::filesystem::path temporary_;
  std::filesystem::path contents_;
  bool is_kept_ = false;
};

}  // namespace matmill::checkpoint
