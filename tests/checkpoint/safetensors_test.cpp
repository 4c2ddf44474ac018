#include "checkpoint/safetensors.hpp"

#include <gmock/gmock.h>

#include <filesystem>

#include "core/file.hpp"
#include "core/json.hpp"
#include "matmill/error.hpp"
#include "support/scratch_folder.hpp"

namespace matmill::checkpoint {
namespace {

class SafetensorsFile : public testing::Test {
 protected:
  std::string write(const std::string& header, const std::string& data) {
    const uint64_t size = header.size();
    write_file_atomically(path_, std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + data);
    return path_;
  }

  static void expect_refusal(const std::string& path, const std::string& reason) {
    EXPECT_THAT([&] { open_safetensors(path); }, testing::ThrowsMessage<Error>(testing::HasSubstr(reason)));
  }

  ScratchFolder folder_;
  std::string path_ = folder_.path() + "/model.safetensors";
};

TEST_F(SafetensorsFile, ReadsArraysAndScalars) {
  const Arrays file = open_safetensors(write(R"({"__metadata__": {"format": "pt"},
      "a": {"dtype": "BF16", "shape": [1, 2], "data_offsets": [0, 4]},
      "b": {"dtype": "U8", "shape": [], "data_offsets": [4, 5]}}  )",
                                             "abcde"));
  EXPECT_EQ(file.size(), 2);
  EXPECT_THAT(file.at("a").shape, testing::ElementsAre(1, 2));
  EXPECT_EQ(file.at("b").bytes(), "e");
}

TEST_F(SafetensorsFile, RefusesDamage) {
  const auto with = [&](const std::string& entry) { return write(R"({"a": )" + entry + "}", "abcd"); };
  expect_refusal(path_, "cannot read");
  expect_refusal(write("[", ""), "not valid JSON");
  expect_refusal(with("3"), "must be a JSON object");
  expect_refusal(with(R"({"dtype": "F32", "shape": [2], "data_offsets": [0, 8]})"), "cut short");
  expect_refusal(with(R"({"dtype": "F32", "shape": [2], "data_offsets": [0, 4]})"), "its shape needs 8");
  expect_refusal(with(R"({"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]})"), "whole number");
  expect_refusal(with(R"({"dtype": "F32", "shape": [1], "data_offsets": [4, 0]})"), "a start and an end");
  expect_refusal(with(R"({"dtype": "F32", "shape": [4611686018427387905], "data_offsets": [0, 4]})"), "2^48");
  expect_refusal(with(R"({"dtype": "X", "shape": [1], "data_offsets": [0, 4]})"), "unknown dtype");
  write_file_atomically(path_, "version https://git-lfs");
  expect_refusal(path_, "git lfs pull");
  write_file_atomically(path_, "<!doctype html>");
  expect_refusal(path_, "announces a header");
  expect_refusal(with(R"({"dtype": "U8", "shape": [3], "data_offsets": [0, 3]})"), "gap at byte 3");
  expect_refusal(with(R"({"dtype": "U8", "shape": [4], "data_offsets": [0, 4]},
                    "b": {"dtype": "U8", "shape": [2], "data_offsets": [2, 4]})"),
                 "overlap");
  expect_refusal(folder_.path(), "not a regular file");
}

TEST_F(SafetensorsFile, AnOpenFileMayBeReplacedButNotChanged) {
  const std::string header = R"({"a": {"dtype": "F4", "shape": [2, 4], "data_offsets": [0, 4]}})";
  const Arrays first = open_safetensors(write(header, "abcd"));
  const Arrays second = open_safetensors(write(header, "efgh"));
  EXPECT_EQ(first.at("a").bytes(), "abcd");
  std::filesystem::resize_file(path_, 8);
  EXPECT_THAT([&] { (void)second.at("a").bytes(); }, testing::ThrowsMessage<Error>(testing::HasSubstr("has changed")));
}

TEST(Json, NumbersThatAreNotFiniteReadAsNullAndAreWrittenAsTheyWere) {
  const std::string contents = R"({"a":[0.0,Infinity,-Infinity,NaN],"b":"\"\u0000NaN"})";
  const Json json = Json::parse(contents, "a config");
  EXPECT_TRUE(json["a"].items()[1].is_null());
  EXPECT_THAT([&] { (void)json["a"].items()[3].number(); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("a[3] is NaN; it must be a number")));
  EXPECT_EQ(json.with("c", 1).without("c").dump(), contents);
}

}  // namespace
}  // namespace matmill::checkpoint
