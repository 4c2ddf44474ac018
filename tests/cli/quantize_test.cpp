// `matmill quantize`, read back through the public API.
#include <sys/stat.h>

#include <filesystem>
#include <limits>

#include "checkpoint/write/pending_folder.hpp"
#include "checkpoint/write/safetensors_writer.hpp"
#include "core/file.hpp"
#include "core/json.hpp"
#include "matmill/checkpoint.hpp"
#include "quantize/host_tensor.hpp"
#include "support/command.hpp"
#include "support/full_disk.hpp"
#include "support/scratch_folder.hpp"

namespace matmill::cli {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class QuantizeCommand : public testing::Test {
 protected:
  QuantizeCommand() {
    write_file_atomically(model / "config.json", R"({"hidden_size": 256})");
    write_file_atomically(model / "tokenizer.json", "{}");
    write_file_atomically(model / "model.safetensors.index.json", R"({"weight_map": {"embed.weight": "a",
        "layers.0.q_proj.weight": "a", "layers.0.k_proj.weight": "b", "layers.0.gate.weight": "b"}})");
    write_shard("a", {"embed.weight", "layers.0.q_proj.weight"});
    values.set(0, 0, 0, 7);  // gives this shard another NVFP4 global scale, unless it is shared
    write_shard("b", {"layers.0.k_proj.weight", "layers.0.gate.weight"});
  }

  void write_shard(const std::string& file, const std::array<std::string, 2>& names) {
    const std::vector<checkpoint::PlannedArray> plan = {{names[0], "BF16", {130, 256}}, {names[1], "BF16", {130, 256}}};
    std::remove((model / file).c_str());
    checkpoint::SafetensorsWriter writer(model / file, plan);
    for (const checkpoint::PlannedArray& array : plan) writer.write(array, values->values.data);
    writer.finish();
  }

  [[nodiscard]] std::string line(const std::string& flags, const std::string& name = "out") const {
    return "quantize " + model.path() + " -o " + outputs / name + " --format " + flags;
  }

  HostTensor values = normal_values(plain(DType::bf16, 1, 130, 256));
  ScratchFolder model;
  ScratchFolder outputs;
};

TEST_F(QuantizeCommand, EveryFormatReadsBackWithTheErrorThatWasShown) {
  const std::pair<const char*, double> formats[] = {{"fp8-tensor", 0.03},
                                                    {"fp8-row", 0.03},
                                                    {"fp8-block", 0.03},
                                                    {"int4", 0.12},
                                                    {"mxfp4", 0.12},
                                                    {"nvfp4", 0.084},  // which Four Over Six exceeds
                                                    {"nvfp4 --scale-rule mse", 0.09},
                                                    {"int4 --asymmetric --group-size 32", 0.09},
                                                    {"int4 --group-size 0", 0.14},
                                                    {"nvfp4 --scale-rule static_6", 0.1}};
  for (int run = 0; const auto& [flags, most] : formats) {
    const std::string out = std::to_string(run++);
    const Outcome outcome = command(line(flags, out));
    ASSERT_EQ(outcome.status, Exit::fine) << flags << outcome.err;
    const Checkpoint checkpoint(outputs / out);
    const LoadedWeight weight = checkpoint.load("layers.0.k_proj.weight");
    EXPECT_THAT(flags, testing::StartsWith(std::string(name(weight.tensor.encoding))));
    double errors = 0;
    double squares = 0;
    values.for_each([&](int64_t batch, int64_t row, int64_t col) {
      errors += std::pow(values.at(batch, row, col) - decode_element<float>(weight.tensor, batch, row, col), 2);
      squares += std::pow(values.at(batch, row, col), 2);
    });
    const double shown = std::stod(outcome.out.substr(outcome.out.find("%   layers.0.k_proj") - 6));
    EXPECT_NEAR(shown, 100 * std::sqrt(errors / squares), 0.006) << flags;
    EXPECT_EQ(weight.tensor.tensor_divisor, std::exp2(std::ilogb(weight.tensor.tensor_divisor)));
    EXPECT_LT(shown, 100 * most) << flags;
    EXPECT_EQ(checkpoint.load("layers.0.q_proj.weight").tensor.tensor_divisor, weight.tensor.tensor_divisor);
    EXPECT_EQ(std::memcmp(checkpoint.load("layers.0.gate.weight").storage.get(), values->values.data, 2UL * 130 * 256),
              0);
  }
}

TEST_F(QuantizeCommand, KeepsTheRestOfTheModelAndShowsProgress) {
  const Outcome outcome = command(line("int4", "out/"), true);
  EXPECT_THAT(outcome.err, HasSubstr("1/2 layers.0.k_proj"));
  EXPECT_THAT(outcome.out, HasSubstr("kept 2 (a router: 1; an embedding, a norm or a head: 1)"));
  const Json config = Json::read(outputs / "out/config.json");
  EXPECT_EQ(config["hidden_size"].integer(), 256);
  EXPECT_THAT(config["quantization_config"]["ignore"].dump(), HasSubstr(R"("embed","layers.0.gate","lm_head")"));
  EXPECT_EQ(read_whole_file(outputs / "out/tokenizer.json"), "{}");
  expect_refusal(line("int4"), Exit::bad_usage, "exists already");
  expect_refusal("quantize --format int4 -o " + outputs / "again " + outputs / "out", Exit::bad_usage,
                 "quantized already");
  EXPECT_THAT(outputs.list(), ElementsAre("out"));
}

TEST_F(QuantizeCommand, AFailureLeavesNothingBehind) {
  expect_refusal(line("nvfp4 --asymmetric"), Exit::bad_usage, "go with int4");
  expect_refusal(line("int4 --scale-rule mse"), Exit::bad_usage, "mse");
  expect_refusal(line("int4 --ignore typo"), Exit::bad_usage, "matches no layer");
  expect_refusal(line("int4 --layer-format typo=fp8"), Exit::bad_usage, "matches no layer");
  expect_refusal(line("int4 --layer-format *.q_proj"), Exit::bad_usage, "a pattern and a format");
  expect_refusal(line("int4 --ignore *.q_proj"), Exit::bad_usage, "or fused with such a layer: 2");
  values.set(0, 5, 5, std::numeric_limits<float>::quiet_NaN());
  write_shard("b", {"layers.0.k_proj.weight", "layers.0.gate.weight"});
  expect_refusal(line("int4"), Exit::bad_usage, "k_proj.weight holds NaN");
  EXPECT_THAT(outputs.list(), ElementsAre());
}

TEST_F(QuantizeCommand, AFileTooLargeToCopyIsRefusedBeforeTheWork) {
  std::filesystem::resize_file(model / "tokenizer.json", (1 << 30) + 1);
  expect_refusal(line("int4"), Exit::bad_usage, "tokenizer.json is larger than 1 GiB");
  EXPECT_THAT(outputs.list(), ElementsAre());
}

TEST_F(QuantizeCommand, AFullDiskOrAKillLeavesNoHalfModel) {
  const auto run = [&] { return command(line("int4")); };
  write_file_atomically(model / "tokenizer.json", std::string(200000, ' '));
  for (const rlim_t room : {1000, 150000}) {  // for neither a shard, nor the tokenizer
    const Outcome outcome = with_room_for(room, run);
    EXPECT_EQ(outcome.status, Exit::machine_lacks);
    EXPECT_THAT(outcome.err, HasSubstr("File too large"));
    EXPECT_THAT(outputs.list(), ElementsAre());
  }
  EXPECT_TRUE(is_killed_writing(1000, run));
  EXPECT_THAT(outputs.list(), ElementsAre(testing::HasSubstr(".tmp-")));
  EXPECT_EQ(run().status, Exit::fine);
}

TEST_F(QuantizeCommand, AnEmptyFolderIsFilledAndNotReplaced) {
  struct stat before = {};
  struct stat after = {};
  stat(outputs.path().c_str(), &before);
  ASSERT_EQ(command(line("int4", "")).status, Exit::fine);
  stat(outputs.path().c_str(), &after);
  EXPECT_EQ(after.st_ino, before.st_ino);
  EXPECT_THAT(outputs.list(), ElementsAre("a", "b", "config.json", "model.safetensors.index.json", "tokenizer.json"));
}

TEST_F(QuantizeCommand, FinishedFilesAreKeptIfTheirNameWasTaken) {
  {
    checkpoint::PendingFolder folder(outputs / "out", model.path());
    write_file_atomically(folder / "config.json", "{}");
    write_file_atomically(outputs / "out", "taken");
    EXPECT_THAT([&] { folder.commit("config.json"); }, testing::ThrowsMessage<Error>(HasSubstr("are kept in")));
  }
  EXPECT_EQ(read_whole_file(outputs / outputs.list().at(1) + "/model/config.json"), "{}");
}

}  // namespace
}  // namespace matmill::cli
