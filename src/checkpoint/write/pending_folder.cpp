#include "checkpoint/write/pending_folder.hpp"

#include <vector>

#include "core/file.hpp"
#include "core/text.hpp"

namespace matmill::checkpoint {

namespace fs = std::filesystem;

PendingFolder::PendingFolder(const std::string& path) : path_(fs::weakly_canonical(fs::absolute(path))) {
  if (!path_.has_filename()) path_ = path_.parent_path();
  const bool exists = fs::exists(path_);
  require(!exists || (fs::is_directory(path_) && fs::is_empty(path_)),
          "{} exists already; remove it, or name another folder", path);
  // An existing folder may be a mount point, which cannot be replaced and whose parent is on another disk.
  std::string name = (exists ? path_ / "unfinished" : path_).string() + ".tmp-XXXXXX";
  fs::create_directories(path_.parent_path());
  if (mkdtemp(name.data()) == nullptr) fail_to_write(path, errno);
  temporary_ = name;
}

PendingFolder::~PendingFolder() {
  std::error_code ignored;
  if (!is_kept_) fs::remove_all(temporary_, ignored);
}

void PendingFolder::commit(const std::string& last) {
  try {
    if (temporary_.parent_path() != path_) return fs::rename(temporary_, path_);
    for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(temporary_), {})) {
      if (file.filename() != last) fs::rename(file, path_ / file.filename());
    }
    fs::rename(temporary_ / last, path_ / last);
  } catch (const fs::filesystem_error& error) {
    is_kept_ = true;
    fail(ErrorCode::invalid_argument, "cannot move the finished files to {}: {}; they are kept in {}", path_.string(),
         error.code().message(), temporary_.string());
  }
}

}  // namespace matmill::checkpoint
