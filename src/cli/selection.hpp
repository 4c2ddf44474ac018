// The flags that say what to run and where, which `bench` and `check` share.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "measure/cases/model_plan.hpp"

namespace matmill::cli {

struct Selection {
  std::vector<std::string> suites;
  std::vector<std::string> shapes;
  std::vector<std::string> grouped_shapes;
  std::optional<int> experts;
  std::optional<int> mean_rows;
  std::string routing;
  std::string grouping;
  std::optional<std::int64_t> batch;
  std::optional<std::int64_t> sequence;
  std::optional<std::int64_t> hidden;
  std::string model;
  std::optional<int> tp;
  std::optional<int> ep;
  std::vector<std::string> tokens;
  std::vector<std::string> formats;
  std::vector<std::string> backends;
  std::string config;
  std::string device;
  std::uint64_t seed = 0;
  std::vector<std::string> epilogue;
  std::optional<int> group_size;
  bool asymmetric = false;
  bool quantize_x = false;
  int max_sms = 0;
  bool batch_invariant = false;
  bool fast_accumulation = false;

  [[nodiscard]] bool sizes_tflops() const { return (batch && shapes.empty()) || sequence || hidden; }
  [[nodiscard]] bool names_cases() const {
    return !suites.empty() || !shapes.empty() || !grouped_shapes.empty() || sizes_tflops() || !model.empty();
  }
};

std::vector<std::string_view> epilogue_names();

/// Empty if none is named.
std::vector<Format> selected_formats(const Selection& selection);
std::vector<Backend> selected_backends(const Selection& selection);

/// Does not look whether a named GPU exists.
Device selected_device(const Selection& selection);

/// Rows per expert, by a distribution's name or from a file.
std::vector<std::int32_t> selected_rows(const Selection& selection, const std::string& routing);

/// The suites, with small shapes if the device is the CPU, and the user's own shapes.
std::vector<measure::Case> selected_cases(const Selection& selection, Device device);

/// Empty if none is named. Reading a model may take seconds.
measure::ModelPlan selected_model(const Selection& selection);

/// Gives each case the seed, the epilogue and the modes that the selection asks for.
void apply_modes(const Selection& selection, std::vector<measure::Case>& cases);

/// The device's name, and why the CPU stands in if it does. Throws ErrorCode::unavailable for a missing GPU.
std::string device_line(const Selection& selection, Device device);

}  // namespace matmill::cli
