// Reading JSON files, with errors that name the file and the key. The parser is slow to compile, so it stays hidden.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace matmill {

/// A value in a document, which it keeps alive. Whatever is absent reads as null. Accessors throw invalid_argument.
class Json {
 public:
  static constexpr std::size_t kMostBytes = 100'000'000;
  static constexpr int kMostDepth = 64;

  using Members = std::vector<std::pair<std::string, Json>>;

  Json() = default;
  Json(const std::string& words);
  Json(const char* words) : Json(std::string(words)) {}
  Json(std::int64_t number);
  Json(int number) : Json(std::int64_t{number}) {}
  Json(bool flag);
  static Json object(const Members& members);
  static Json list(const std::vector<Json>& items);

  /// Takes a byte order mark, comments and Python's NaN and Infinity, which read as null and dump as they were.
  /// `origin` is for errors.
  static Json parse(std::string_view contents, const std::string& origin);
  static Json read(const std::string& path);

  [[nodiscard]] bool is_null() const;
  [[nodiscard]] bool is_object() const;
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] bool is_string() const;

  [[nodiscard]] Json operator[](const std::string& key) const;
  /// Sorted. Null has none.
  [[nodiscard]] std::vector<std::string> keys() const;
  /// Null has none.
  [[nodiscard]] std::vector<Json> items() const;

  [[nodiscard]] std::int64_t integer(std::int64_t least = 0, std::int64_t most = INT64_MAX) const;
  [[nodiscard]] double number() const;
  [[nodiscard]] std::string string() const;
  [[nodiscard]] std::string string_or(const std::string& fallback) const { return is_null() ? fallback : string(); }
  /// A string in lower case and without white space.
  [[nodiscard]] std::string name_or(const std::string& fallback) const;
  [[nodiscard]] bool flag_or(bool fallback) const;

  /// A copy of an object, with one member added or replaced.
  [[nodiscard]] Json with(const std::string& key, const Json& value) const;
  /// A copy of an object, less one member.
  [[nodiscard]] Json without(const std::string& key) const;
  /// On one line without an indent.
  [[nodiscard]] std::string dump(int indent = -1) const;

  /// Throws "FILE: KEY is VALUE; `rule`" unless `holds`.
  void expect(bool holds, std::string_view rule) const;

 private:
  [[nodiscard]] Json child(const void* node, std::string path) const;

  std::shared_ptr<const void> node_;
  std::string origin_;
  std::string path_;
};

using Words = std::initializer_list<std::string_view>;

bool is_among(std::string_view word, Words words);
bool contains_any(std::string_view word, Words parts);

/// A JSON string, with its quotes.
std::string json_string(std::string_view words);

}  // namespace matmill
