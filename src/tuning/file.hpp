// Tuning files and recordings: JSON Lines in which every line carries its version, so that `cat` merges them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tuning/signature.hpp"

namespace matmill::tuning {

struct Entry {
  Signature problem;  ///< as measured; the entry serves its bucket
  Origin origin;
  Backend backend = Backend::automatic;
  std::string config;
  bool beats_default = false;  ///< otherwise the candidate is the default, and the entry only marks work as done
  double default_us = 0;
  double tuned_us = 0;
  bool partial = false;  ///< the budget ended the search
};

struct Recorded {
  Signature problem;
  std::int64_t calls = 1;
};

struct BadLine {
  int number = 0;
  std::string reason;
};

struct Contents {
  std::vector<Entry> entries;
  std::vector<Recorded> problems;
  std::vector<BadLine> bad_lines;
};

/// Throws invalid_argument if the file cannot be read, is UTF-16 or is larger than 100 MB.
std::string read_text(const std::string& path);

Contents parse(std::string_view contents);

/// Creates the file or merges into it, under a lock and by renaming, so that neither other writers nor a kill lose
/// anything. An entry replaces one of the same bucket, card, library and kernels; calls add up; other lines stay.
/// Throws Error if the file cannot be written, holds something else or would grow too large to be read.
void merge_into(const std::string& path, std::span<const Entry> entries, std::span<const Recorded> problems = {});

/// Adds one line under the same lock, in a time that does not grow with the file. The next merge adds up its calls.
void append_to(const std::string& path, const Recorded& problem);

}  // namespace matmill::tuning
