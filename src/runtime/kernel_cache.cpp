#include "runtime/kernel_cache.hpp"

#include <sys/stat.h>

#include <atomic>
#include <filesystem>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/file.hpp"
#include "core/text.hpp"
#include "core/warning.hpp"
#include "runtime/parallel.hpp"
#include "runtime/shared_library.hpp"

namespace matmill {
namespace {

constexpr int kEntryVersion = 1;

std::atomic<int> unkept_kernels = 0;

std::string hash_of(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return text("{:016x}{:016x}", hash.high64, hash.low64);
}

/// An entry is this line and then the cubin.
std::string entry_heading(const std::string& key, std::string_view cubin) {
  return text("matmill kernel {} {} {}\n", kEntryVersion, key, hash_of(cubin));
}

std::optional<Cubin> cubin_in(const std::optional<std::string>& entry, const std::string& key) {
  if (!entry) return std::nullopt;
  const std::string_view cubin = std::string_view(*entry).substr(entry->find('\n') + 1);
  if (!entry->starts_with(entry_heading(key, cubin))) return std::nullopt;
  return Cubin(cubin.begin(), cubin.end());
}

std::string entry_of(const std::string& key, const Cubin& cubin) {
  const std::string_view bytes(cubin.data(), cubin.size());
  return entry_heading(key, bytes).append(bytes);
}

/// The cache's own folder is private, unless its user made it beforehand; `kernels` then has the same readers.
/// Returns the mode for entries. A failure shows when one is written.
mode_t create_cache(const std::filesystem::path& kernels) {
  const std::filesystem::path own = kernels.parent_path();
  std::error_code ignored;
  create_directories(own.parent_path(), ignored);
  mkdir(own.c_str(), 0700);
  struct stat status = {};
  stat(own.c_str(), &status);
  const mode_t mode = others_can_write(status) ? 0700 : status.st_mode & 0755U;
  mkdir(kernels.c_str(), mode);
  return mode & 0644U;
}

bool is_usable(const std::string& folder) {
  static std::atomic<bool> warned = false;
  const std::string objection = cache_objection(folder);
  if (!objection.empty() && !warned.exchange(true)) warn(text("the kernel cache {} is {}", folder, objection));
  return !folder.empty() && objection.empty();
}

/// NVRTC does not report its patch level, so the size of its file stands in for that.
std::string compiler_tag() {
  const NvrtcInfo& nvrtc = nvrtc_info();
  struct stat file = {};
  stat(nvrtc.path.c_str(), &file);
  return text("nvrtc{}.{}.{:x}", nvrtc.major, nvrtc.minor, file.st_size);
}

std::string cache_key(const CompilerInput& input) { return text("{}-{}", content_key(input), compiler_tag()); }

}  // namespace

std::string content_key(const CompilerInput& input) {
  std::string content = input.source;
  const auto add = [&](std::string_view piece) { content.append(1, '\0').append(piece); };
  for (const EmbeddedHeader& header : input.headers) {
    add(header.name);
    add(header.text);
  }
  for (const std::string& option : input.options) add(option);
  return hash_of(content);
}

std::string KernelStore::path_of(const std::string& key) const { return text("{}/{}.kernel", folder_, key); }

std::optional<Cubin> KernelStore::read(const std::string& key) const {
  return cubin_in(read_whole_file(path_of(key)), key);
}

void KernelStore::write(const std::string& key, const Cubin& cubin) const {
  std::error_code ignored;  // a failure shows when the entry is written
  std::filesystem::create_directories(folder_, ignored);
  replace_file(path_of(key), entry_of(key, cubin), 0644);
}

std::string cache_objection(const std::string& folder) {
  struct stat status = {};
  if (stat(folder.c_str(), &status) != 0 || !others_can_write(status)) return {};
  return "not used, since other users can write to it; delete it, or name another in MATMILL_CACHE_DIR";
}

std::string kernel_cache_folder() {
  if (const std::string chosen = environment("MATMILL_CACHE_DIR"); !chosen.empty()) return chosen + "/kernels";
  if (const std::string xdg = environment("XDG_CACHE_HOME"); xdg.starts_with('/')) return xdg + "/matmill/kernels";
  const std::string home = environment("HOME");
  return home.empty() ? "" : home + "/.cache/matmill/kernels";
}

std::string shipped_kernel_folder() { return own_folder() + "/matmill-kernels"; }

void keep_cubin(const CompilerInput& input, const Cubin& cubin, const std::string& folder) {
  try {
    require(!folder.empty(), "there is no cache folder");
    const mode_t mode = create_cache(folder);
    require(is_usable(folder), "the cache is not trusted");
    const std::string key = cache_key(input);
    replace_file(KernelStore(folder).path_of(key), entry_of(key, cubin), mode);
  } catch (const Error&) {
    ++unkept_kernels;  // a read-only or full cache costs the next process a compilation, and nothing else
  }
}

Cubin cached_cubin(const CompilerInput& input, const std::string& folder) {
  if (is_usable(folder)) {
    const std::string key = cache_key(input);
    if (auto kept = cubin_in(read_own_file(KernelStore(folder).path_of(key)), key)) return std::move(*kept);
  }
  Cubin cubin = compile(input).cubin;
  keep_cubin(input, cubin, folder);
  return cubin;
}

int unkept_kernel_count() { return unkept_kernels; }

void compile_into(const std::string& folder, std::span<const KernelSpec> specs, int compute_capability, Code code) {
  const KernelStore store(folder);
  run_jobs(specs.size(), [&](std::size_t index) {
    const CompilerInput input = compiler_input(specs[index], compute_capability, code);
    const std::string key = content_key(input);
    if (!store.read(key)) store.write(key, cached_cubin(input, kernel_cache_folder()));
  });
}

}  // namespace matmill
