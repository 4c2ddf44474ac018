#include "checkpoint/write/pending_folder.hpp"

#include <cerrno>
#include <cstdlib>
#include <vector>

#include "core/file.hpp"
#include "core/text.hpp"

namespace matmill::checkpoint {

namespace fs = std::filesystem;

namespace {

void narrow(const fs::path& path, fs::perms allowed) {
  // Some mounted disks have no modes to change, so ask only where there is something to take.
  const fs::perms excess = fs::status(path).permissions() & fs::perms::all & ~(allowed | fs::perms::owner_all);
  if (excess != fs::perms::none) fs::permissions(path, excess, fs::perm_options::remove);
}

fs::perms rights_within(const fs::path& folder) {
  using enum fs::perms;
  const fs::perms mode = fs::status(folder).permissions();
  return ((mode & group_exec) != none ? group_all : none) | ((mode & others_exec) != none ? others_all : none);
}

}  // namespace

PendingFolder::PendingFolder(const std::string& path, fs::path origin)
    : path_(fs::weakly_canonical(fs::absolute(path))), origin_(std::move(origin)) {
  if (!path_.has_filename()) path_ = path_.parent_path();
  const bool exists = fs::exists(path_);
  require(!exists || (fs::is_directory(path_) && fs::is_empty(path_)),
          "{} exists already; remove it, or name another folder", path);
  fs::create_directories(path_.parent_path());
  // An existing folder may be a mount point, which cannot be replaced and whose parent is on another disk.
  std::string name = (exists ? path_ / "unfinished" : path_).string() + ".tmp-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) fail_to_write(path, errno);
  temporary_ = name;
  contents_ = temporary_ / "model";
  fs::create_directory(contents_);
}

PendingFolder::~PendingFolder() {
  std::error_code ignored;
  if (!is_kept_) fs::remove_all(temporary_, ignored);
}

void PendingFolder::inherit_mode(const std::string& name, const std::string& source) const {
  const fs::path file = origin_ / source;
  narrow(contents_ / name, fs::status(file).permissions() & rights_within(origin_) & rights_within(file.parent_path()));
}

void PendingFolder::commit(const std::string& last) {
  try {
    narrow(contents_, fs::status(origin_).permissions());
    if (temporary_.parent_path() != path_) return fs::rename(contents_, path_);
    for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(contents_), {})) {
      if (file.filename() != last) fs::rename(file, path_ / file.filename());
    }
    fs::rename(contents_ / last, path_ / last);
  } catch (const fs::filesystem_error& error) {
    is_kept_ = true;
    fail(ErrorCode::invalid_argument, "cannot move the finished files to {}: {}; they are kept in {}", path_.string(),
         error.code().message(), contents_.string());
  }
}

}  // namespace matmill::checkpoint
