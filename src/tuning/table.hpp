// A tuning file in memory, and the way from one of its entries back to a candidate.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tuning/file.hpp"

namespace matmill::tuning {

using Warn = std::function<void(const std::string&)>;

/// Thread-safe. Of all the damaged, stale and foreign entries that it meets, it warns of the first.
class Table {
 public:
  /// Throws invalid_argument if the file cannot be read.
  Table(const std::string& path, Warn warn);

  struct Found {
    const Entry* entry = nullptr;
    std::string objection;  ///< why an entry for this problem cannot be used
  };

  /// The last entry for the problem's bucket that was made on such a card with this code.
  [[nodiscard]] Found find(Device device, const Signature& problem) const;

  /// Why an entry that was found is a miss after all. Elsewhere in its bucket that is ordinary, and not warned of.
  [[nodiscard]] std::string not_offered(const Entry& entry, const Signature& problem) const;

  [[nodiscard]] const std::string& path() const { return path_; }

  void warn_once(const std::string& message) const;

 private:
  std::string path_;
  Warn warn_;
  std::map<Signature, std::vector<Entry>> buckets_;
  mutable std::atomic<bool> warned_ = false;
};

}  // namespace matmill::tuning
