#include "cli/report_files.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <exception>

#include "core/file.hpp"
#include "core/text.hpp"

namespace matmill::cli {
namespace {

std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/') + 1) + "."; }
std::string leaf_of(const std::string& path) { return path.substr(path.rfind('/') + 1); }

/// Neither need exist.
bool is_same_place(const std::string& one, const std::string& other) {
  const std::string a = link_target(one);
  const std::string b = link_target(other);
  return is_same_file(a, b) || (leaf_of(a) == leaf_of(b) && is_same_file(folder_of(a), folder_of(b)));
}

void require_writable_path(const std::string& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) == 0) {
    require(!S_ISDIR(status.st_mode), "cannot write {}: it is a folder; name a file in it", path);
    if (!S_ISREG(status.st_mode) || standard_stream_of(path)) return;
    require(access(path.c_str(), W_OK) == 0, "cannot write {}: it is read-only", path);
  }
  require(access(folder_of(link_target(path)).c_str(), W_OK) == 0,
          "cannot write {}: its folder is missing or read-only", path);
}

void rescue(const report::Report& report, Console& console) {
  const std::string folder = environment("TMPDIR");
  try {
    const std::string path =
        write_private_file((folder.empty() ? "/tmp" : folder) + "/matmill-results-", ".json", to_json(report));
    console.error(text("the results are kept in {}, which `matmill report` reads", path));
  } catch (const Error&) {
    console.error("the results follow on standard output, as JSON");
    console.line(to_json(report));
  }
}

}  // namespace

void require_writable(const std::vector<std::string>& paths, const std::vector<std::string>& inputs) {
  std::vector<std::string> outputs;
  for (const std::string& path : paths) {
    if (path.empty()) continue;
    require_writable_path(path);
    for (const std::string& input : inputs) {
      require(!is_same_file(path, input), "{} is also an input; write to another file", path);
    }
    for (const std::string& other : outputs) {
      require(!is_same_place(path, other), "two outputs both name {}; give each its own file", path);
    }
    outputs.push_back(path);
  }
}

void ReportFiles::write(const report::Report& report) const {
  std::exception_ptr failure;
  for (const auto& [path, format] :
       {std::pair{&json, &report::to_json}, std::pair{&csv, &report::to_csv}, std::pair{&html, &report::to_html}}) {
    try {
      if (!path->empty()) write_file_atomically(*path, format(report));
    } catch (const Error&) {
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void ReportFiles::write_or_rescue(const report::Report& report, Console& console) const {
  try {
    write(report);
  } catch (const Error&) {
    rescue(report, console);
    throw;
  }
}

}  // namespace matmill::cli
