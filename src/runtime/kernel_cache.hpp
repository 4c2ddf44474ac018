// Compiled kernels on disk: those that a package ships, and those that this machine has compiled.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "runtime/compiler.hpp"

namespace matmill {

using Cubin = std::vector<char>;

/// A hash of the source, every header that it includes, and the options, which name the architecture.
std::string content_key(const CompilerInput& input);

/// A folder of checksummed entries that any number of processes may read and write at once.
class KernelStore {
 public:
  explicit KernelStore(std::string folder) : folder_(std::move(folder)) {}

  /// Empty if the entry is missing, damaged or of another format version.
  [[nodiscard]] std::optional<Cubin> read(const std::string& key) const;
  /// Creates the folder if need be. Throws Error if it cannot be written.
  void write(const std::string& key, const Cubin& cubin) const;

  [[nodiscard]] std::string path_of(const std::string& key) const;

 private:
  std::string folder_;
};

/// "kernels" in $MATMILL_CACHE_DIR, else in $XDG_CACHE_HOME/matmill or ~/.cache/matmill; "" if none of those is set.
std::string kernel_cache_folder();

/// Why the cache in `folder` is neither read nor written; empty if it is. Its entries are code that will run.
std::string cache_objection(const std::string& folder);

/// "matmill-kernels" beside the library or the command. Its entries go by content_key() alone and need no NVRTC.
std::string shipped_kernel_folder();

/// The compute capabilities for which a package has kernels.
constexpr std::array kShippedCards = {80, 89, 90, 100, 120};

/// Whose shipped kernels a card takes: machine code also runs on later cards of its major version.
constexpr int shipped_capability(int compute_capability) {
  int nearest = compute_capability;
  for (const int card : kShippedCards) {
    if (card <= compute_capability && card / 10 == compute_capability / 10) nearest = card;
  }
  return nearest;
}

/// Puts what this machine's NVRTC made of `input` in `folder`, if the folder allows.
void keep_cubin(const CompilerInput& input, const Cubin& cubin, const std::string& folder);

/// From `folder`, else compiled and kept there.
Cubin cached_cubin(const CompilerInput& input, const std::string& folder);

/// The kernels that this process compiled but could not keep.
int unkept_kernel_count();

/// Adds what it lacks of `specs` to a folder of shipped kernels, through the cache and on all cores. Needs no GPU.
void compile_into(const std::string& folder, std::span<const KernelSpec> specs, int compute_capability,
                  Code code = Code::machine);

}  // namespace matmill
