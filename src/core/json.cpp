#include "core/json.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/text.hpp"
#include "core/text_file.hpp"

namespace matmill {
namespace {

using Node = nlohmann::json;

/// Each item of a list has its own copy of the keys above it.
constexpr std::size_t kMostShownOfKey = 120;

/// One would cut short a file's name, a name in the C ABI, or the message that quotes it.
bool has_nul(const std::string& words) { return words.find('\0') != std::string::npos; }

/// Python writes these for numbers, and the library refuses them. In a tree, each is a string that starts with a NUL.
constexpr std::array<std::string_view, 3> kNonFinite = {"NaN", "Infinity", "-Infinity"};

std::string stand_in_for(std::string_view word) { return text(R"("\u0000{}")", word); }

bool is_stand_in(const Node& node) {
  if (!node.is_string()) return false;
  const std::string_view words = node.get_ref<const std::string&>();
  return words.starts_with('\0') && std::ranges::count(kNonFinite, words.substr(1)) > 0;
}

const Node& node_of(const std::shared_ptr<const void>& pointer) {
  static const Node null;
  const auto* node = static_cast<const Node*>(pointer.get());
  return node == nullptr || is_stand_in(*node) ? null : *node;
}

std::string dump_node(const Node& node, int indent = -1) {
  std::string dumped = node.dump(indent, ' ', false, Node::error_handler_t::replace);
  for (const std::string_view word : kNonFinite) {
    const std::string stand_in = stand_in_for(word);
    std::string restored;
    std::size_t done = 0;
    for (std::size_t at = dumped.find(stand_in); at != std::string::npos; at = dumped.find(stand_in, at + 1)) {
      if (at > 0 && dumped[at - 1] == '\\') continue;  // a quotation mark inside a string
      restored.append(dumped, done, at - done).append(word);
      done = at + stand_in.size();
    }
    dumped = restored.append(dumped, done);
  }
  return dumped;
}

/// Also bounds the nesting, since copying and printing a value recurse.
std::string with_stand_ins(std::string_view contents, const std::string& origin) {
  std::string strict;
  strict.reserve(contents.size());
  int depth = 0;
  for (std::size_t i = 0; i < contents.size();) {
    const std::string_view rest = contents.substr(i);
    std::size_t length = 1;
    bool is_non_finite = false;
    if (rest[0] == '"') {
      while (length < rest.size() && rest[length] != '"') length += rest[length] == '\\' ? 2 : 1;
      ++length;
    } else if (rest.starts_with("//")) {
      length = std::min(rest.find_first_of(std::string_view("\r\n\0", 3)), rest.size());  // as the parser ends it
    } else if (rest.starts_with("/*")) {
      length = std::min(rest.find("*/", 2), rest.size()) + 2;
    } else if (rest[0] == '[' || rest[0] == '{') {
      require(++depth <= Json::kMostDepth, "{} nests more than {} levels deep", origin, Json::kMostDepth);
    } else if (rest[0] == ']' || rest[0] == '}') {
      --depth;
    } else {
      for (const std::string_view word : kNonFinite) {
        if (!rest.starts_with(word)) continue;
        length = word.size();
        is_non_finite = true;
      }
    }
    strict += is_non_finite ? stand_in_for(rest.substr(0, length)) : rest.substr(0, length);
    i += length;
  }
  return strict;
}

}  // namespace

Json::Json(const std::string& words) : node_(std::make_shared<Node>(words)) {}
Json::Json(std::int64_t number) : node_(std::make_shared<Node>(number)) {}
Json::Json(bool flag) : node_(std::make_shared<Node>(flag)) {}

Json Json::object(const Members& members) {
  const auto node = std::make_shared<Node>(Node::object());
  for (const auto& [key, value] : members) (*node)[key] = node_of(value.node_);
  Json result;
  result.node_ = node;
  return result;
}

Json Json::list(const std::vector<Json>& items) {
  const auto node = std::make_shared<Node>(Node::array());
  for (const Json& item : items) node->push_back(node_of(item.node_));
  Json result;
  result.node_ = node;
  return result;
}

Json Json::parse(std::string_view contents, const std::string& origin) {
  Json root;
  root.origin_ = origin;
  try {
    root.node_ = std::make_shared<Node>(Node::parse(with_stand_ins(contents, origin), nullptr, true, true));
  } catch (const Node::exception& error) {
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find(']') + 2);
    fail(ErrorCode::invalid_argument, "{} is not valid JSON: {}", origin,
         reason.substr(0, std::min<std::size_t>(reason.find("; last read"), 200)));
  }
  return root;
}

Json Json::read(const std::string& path) {
  return parse(read_text_file(path, {kMostBytes, "100 MB, the limit for a JSON file"}), path);
}

bool Json::is_null() const { return node_of(node_).is_null(); }
bool Json::is_object() const { return node_of(node_).is_object(); }
bool Json::is_list() const { return node_of(node_).is_array(); }
bool Json::is_string() const { return node_of(node_).is_string(); }

Json Json::child(const void* node, std::string path) const {
  Json result;
  if (node != nullptr) result.node_ = {node_, node};
  result.origin_ = origin_;
  result.path_ = std::move(path);
  return result;
}

Json Json::operator[](const std::string& key) const {
  expect(is_null() || is_object(), "it must be a JSON object");
  const Node& node = node_of(node_);
  const auto found = node.find(key);
  const std::string shown = key.substr(0, kMostShownOfKey);
  return child(found == node.end() ? nullptr : &*found, path_.empty() ? shown : path_ + '.' + shown);
}

std::vector<std::string> Json::keys() const {
  expect(is_null() || is_object(), "it must be a JSON object");
  std::vector<std::string> names;
  const Node& node = node_of(node_);
  for (auto member = node.begin(); member != node.end(); ++member) names.push_back(member.key());
  expect(std::ranges::none_of(names, has_nul), "no key may hold a NUL");
  return names;
}

std::vector<Json> Json::items() const {
  expect(is_null() || is_list(), "it must be a list");
  std::vector<Json> list;
  for (const Node& item : node_of(node_)) list.push_back(child(&item, text("{}[{}]", path_, list.size())));
  return list;
}

std::int64_t Json::integer(std::int64_t least, std::int64_t most) const {
  const Node& node = node_of(node_);
  const double real = node.is_number() ? node.get<double>() : NAN;
  const bool is_whole = real == std::floor(real) && std::abs(real) < 0x1p63;
  const std::int64_t value = is_whole ? node.get<std::int64_t>() : 0;
  if (!is_whole || value < least || value > most) {
    expect(false, text("it must be a whole number from {} to {}", least, most));
  }
  return value;
}

double Json::number() const {
  expect(node_of(node_).is_number(), "it must be a number");
  return node_of(node_).get<double>();
}

std::string Json::string() const {
  expect(is_string(), "it must be a string");
  auto words = node_of(node_).get<std::string>();
  expect(!has_nul(words), "it may not hold a NUL");
  return words;
}

std::string Json::name_or(const std::string& fallback) const {
  std::string word;
  for (const unsigned char letter : string_or(fallback)) {
    if (std::isspace(letter) == 0) word += static_cast<char>(std::tolower(letter));
  }
  return word;
}

bool Json::flag_or(bool fallback) const {
  expect(is_null() || node_of(node_).is_boolean(), "it must be true or false");
  return is_null() ? fallback : node_of(node_).get<bool>();
}

Json Json::with(const std::string& key, const Json& value) const {
  expect(is_null() || is_object(), "it must be a JSON object");
  const auto copy = std::make_shared<Node>(node_of(node_));
  (*copy)[key] = node_of(value.node_);
  Json result = *this;
  result.node_ = copy;
  return result;
}

Json Json::without(const std::string& key) const {
  expect(is_object(), "it must be a JSON object");
  const auto copy = std::make_shared<Node>(node_of(node_));
  copy->erase(key);
  Json result = *this;
  result.node_ = copy;
  return result;
}

std::string Json::dump(int indent) const { return dump_node(node_of(node_), indent); }

void Json::expect(bool holds, std::string_view rule) const {
  if (holds) return;
  constexpr std::size_t kMostShown = 60;
  std::string shown = node_ ? dump_node(*static_cast<const Node*>(node_.get())) : "missing";
  if (shown.size() > kMostShown) shown = shown.substr(0, kMostShown) + "...";
  fail(ErrorCode::invalid_argument, "{}: {} is {}; {}", origin_, path_.empty() ? "the top level" : path_, shown, rule);
}

bool is_among(std::string_view word, Words words) { return std::ranges::find(words, word) != words.end(); }

bool contains_any(std::string_view word, Words parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return word.find(part) != std::string_view::npos; });
}

std::string json_string(std::string_view words) { return dump_node(std::string(words)); }

}  // namespace matmill
