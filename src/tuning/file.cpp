#include "tuning/file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <map>
#include <system_error>

#include "core/file.hpp"
#include "core/json.hpp"
#include "core/parse.hpp"
#include "core/text.hpp"
#include "core/text_file.hpp"
#include "matmill/describe.hpp"

namespace matmill::tuning {
namespace {

constexpr SizeLimit kLimit = {100'000'000, "100 MB, the limit for a tuning file or a list of problems"};
constexpr int64_t kFileVersion = 1;
constexpr const char* kEntryTag = "matmill_tuning";
constexpr const char* kProblemTag = "matmill_problem";
constexpr int64_t kLargestCount = int64_t{1} << 60;

int64_t count_at(const Json& line, const char* key) { return line[key].integer(1, kLargestCount); }

/// Damaged words would match no problem, and so would never be reported.
std::string words_at(const Json& line) {
  std::string words = line["problem"].string();
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz0123456789 .=-";
  require(words.find_first_not_of(kLetters) == std::string::npos && words.find(" n=") != std::string::npos &&
              words.find("  ") == std::string::npos && !words.starts_with(' ') &&
              kLetters.find(words.back()) < kLetters.find(' '),
          "\"problem\" is not as matmill writes it, such as \"bf16 n=8 k=8 x=bf16 w=bf16 out=bf16\"");
  return words;
}

Json object_in(std::string_view source) {
  try {
    if (source.starts_with('{')) return Json::parse(source, "the entry");
  } catch (const Error&) {
    // The parser's own reason would speak of line 1.
  }
  fail(ErrorCode::invalid_argument, "it is not one whole JSON object");
}

void parse_line(std::string_view source, Contents& contents) {
  const Json line = object_in(source);
  const bool is_entry = !line[kEntryTag].is_null();
  require(is_entry || !line[kProblemTag].is_null(), "it is neither a tuning entry nor a recorded problem");
  const int64_t version = count_at(line, is_entry ? kEntryTag : kProblemTag);
  require(version == kFileVersion, "it has version {}, and this matmill reads version {}", version, kFileVersion);
  const Signature problem{words_at(line), count_at(line, "m")};
  if (!is_entry) return contents.problems.push_back({problem, count_at(line, "calls")});
  const Origin origin{line["card"].string(), line["library"].string(), line["kernels"].string(),
                      line["cublaslt"].string_or("")};
  const Json beats_default = line["beats_default"];
  beats_default.expect(!beats_default.is_null(), "it must be true or false");
  contents.entries.push_back({problem, origin, parse_backend(line["backend"].name_or("").substr(0, 24)),
                              line["config"].string(), beats_default.flag_or(false), line["default_us"].number(),
                              line["tuned_us"].number(), line["partial"].flag_or(false)});
}

std::string start_of_line(const char* tag, const Signature& problem) {
  return text(R"({{"{}":{},"problem":{},"m":{})", tag, kFileVersion, json_string(problem.words), problem.m);
}

std::string line_of(const Entry& entry) {
  const Origin& origin = entry.origin;
  std::string line = start_of_line(kEntryTag, entry.problem);
  const auto add = [&](const char* key, std::string_view value) {
    line += text(R"(,"{}":{})", key, json_string(value));
  };
  add("card", origin.card);
  add("library", origin.library);
  add("kernels", origin.kernels);
  if (!origin.cublaslt.empty()) add("cublaslt", origin.cublaslt);
  add("backend", name(entry.backend));
  add("config", entry.config);
  return text(R"({},"beats_default":{},"default_us":{:.3f},"tuned_us":{:.3f}{}}})", line, entry.beats_default,
              entry.default_us, entry.tuned_us, entry.partial ? R"(,"partial":true)" : "");
}

std::string line_of(const Signature& problem, int64_t calls) {
  return text(R"({},"calls":{}}})", start_of_line(kProblemTag, problem), calls);
}

bool replaces(const Entry& newer, const Entry& older) {
  return newer.problem.bucket() == older.problem.bucket() && newer.origin.card == older.origin.card &&
         newer.origin.library == older.origin.library && newer.origin.kernels == older.origin.kernels;
}

/// True also of a line that is damaged, cut short or of another version.
bool was_written_by_us(std::string_view line) {
  return line.starts_with('{') && std::ranges::any_of(std::array{kEntryTag, kProblemTag}, [&](const char* tag) {
           const std::string key = text("\"{}\":", tag);
           const std::size_t at = line.find(key);
           if (at == std::string_view::npos) return key.starts_with(line.substr(1));
           return line.find_first_not_of(' ', at + key.size()) == line.find_first_of("0123456789", at);
         });
}

/// A script or a page may quote a line of ours, and a file of ours may hold a few stray ones.
void require_our_kind(const std::string& path, std::string_view contents) {
  std::vector<std::string_view> lines = lines_of(contents);
  std::erase_if(lines, [](std::string_view line) { return line.empty() || line.starts_with('#'); });
  require(lines.empty() || was_written_by_us(lines.front()) ||
              2 * std::ranges::count_if(lines, was_written_by_us) > std::ssize(lines),
          "{} holds something other than tuning entries or recorded problems; name another file", path);
}

/// Holds the lock of the file that has this name now. Writers replace the file, so a waiter may have to start again.
class FileLock {
 public:
  explicit FileLock(const std::string& path) {
    while (true) {
      descriptor_ = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
      if (descriptor_ < 0) fail_to_write(path, errno);
      struct stat held = {};
      struct stat named = {};
      const bool regular = fstat(descriptor_, &held) == 0 && S_ISREG(held.st_mode);
      const int error = !regular || flock(descriptor_, LOCK_EX) == 0 ? 0 : errno;
      if (regular && error == 0 && stat(path.c_str(), &named) == 0 && named.st_ino == held.st_ino) return;
      close(descriptor_);
      require(regular, "cannot write {}: it is not a regular file", path);
      require(error == 0 || error == EINTR, "cannot lock {}: {}; use a file system that has locks", path,
              std::generic_category().message(error));
    }
  }
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock() {
    flock(descriptor_, LOCK_UN);  // a child forked meanwhile would hold it on
    close(descriptor_);
  }

  [[nodiscard]] int descriptor() const { return descriptor_; }

 private:
  int descriptor_ = -1;
};

}  // namespace

std::string read_text(const std::string& path) { return read_text_file(path, kLimit); }

Contents parse(std::string_view contents) {
  Contents parsed;
  for (int number = 0; const std::string_view line : lines_of(contents)) {
    ++number;
    try {
      if (!line.empty() && !line.starts_with('#')) parse_line(line, parsed);
    } catch (const Error& error) {
      parsed.bad_lines.push_back({number, error.what()});
    }
  }
  return parsed;
}

void merge_into(const std::string& path, std::span<const Entry> entries, std::span<const Recorded> problems) {
  const FileLock lock(path);
  const std::string old = read_text(path);
  require_our_kind(path, old);
  if (entries.empty() && problems.empty()) return;
  std::map<Signature, int64_t> calls;
  const auto count = [&](const Recorded& recorded) {
    int64_t& total = calls[recorded.problem];
    total = std::min(total + recorded.calls, kLargestCount);
  };
  std::ranges::for_each(problems, count);
  std::string merged;
  for (const std::string_view line : lines_of(old)) {
    // Every entry of a run is merged on its own, so parsing all lines each time would soon cost more than tuning.
    const auto mentions = [&](std::string_view words) { return line.find(words) != std::string_view::npos; };
    const bool may_change = mentions(kProblemTag) || std::ranges::any_of(entries, mentions, [](const Entry& entry) {
                              return std::string_view(entry.problem.words);
                            });
    const Contents parsed = may_change ? parse(line) : Contents{};
    std::ranges::for_each(parsed.problems, count);
    const auto replaces_it = [&](const Entry& entry) { return replaces(entry, parsed.entries.front()); };
    const bool replaced = !parsed.entries.empty() && std::ranges::any_of(entries, replaces_it);
    if (!line.empty() && parsed.problems.empty() && !replaced) merged.append(line) += '\n';
  }
  for (const Entry& entry : entries) merged += line_of(entry) + '\n';
  for (const auto& [problem, total] : calls) {
    if (total > 0) merged += line_of(problem, total) + '\n';
  }
  require(merged.size() <= kLimit.bytes, "{} would grow past {}; name another file", path, kLimit.words);
  write_file_atomically(path, merged);
}

void append_to(const std::string& path, const Recorded& problem) {
  const FileLock lock(path);
  const off_t size = lseek(lock.descriptor(), 0, SEEK_END);
  char last = '\n';
  const bool ends_in_a_line = size > 0 && pread(lock.descriptor(), &last, 1, size - 1) == 1 && last != '\n';
  const std::string line = text("{}{}\n", ends_in_a_line ? "\n" : "", line_of(problem.problem, problem.calls));
  require(size + line.size() <= kLimit.bytes, "{} would grow past {}; name another file", path, kLimit.words);
  if (write_all(lock.descriptor(), line)) return;
  const int error = errno;
  fail_to_write(path, ftruncate(lock.descriptor(), size) == 0 ? error : errno);
}

}  // namespace matmill::tuning
