// Writing a whole model in FP8 or 4 bits, one tensor at a time.
#pragma once

#include "checkpoint/model_files.hpp"
#include "checkpoint/write/companions.hpp"
#include "checkpoint/write/model_plan.hpp"
#include "checkpoint/write/pending_folder.hpp"
#include "checkpoint/write/safetensors_writer.hpp"

namespace matmill::checkpoint {

struct Progress {
  std::function<bool()> must_stop;
  std::function<void(const std::string& name)> starting;                                ///< a layer that is quantized
  std::function<void(const std::string& name, const Shape& shape, double error)> done;  ///< with its relative error
};

class ModelWriter {
 public:
  /// Opens a plain or FP8 model and plans it. Throws invalid_argument where no output would load rightly.
  ModelWriter(const std::string& path, const Request& request);

  [[nodiscard]] const ModelPlan& plan() const { return plan_; }
  [[nodiscard]] const Companions& companions() const { return companions_; }

  /// Returns the bytes of tensors written. If it was stopped or throws, it leaves nothing behind.
  std::optional<std::int64_t> write(const std::string& path, Device device, const Progress& progress);

 private:
  void change_to_bfloat16();
  [[nodiscard]] const Recipe* recipe_of(const std::string& name) const;
  [[nodiscard]] std::vector<PlannedArray> arrays_for(const std::string& name) const;
  void write_array(const std::string& name, Device device, const Progress& progress, SafetensorsWriter& writer);
  [[nodiscard]] float shared_amax(const std::string& name, const Tensor& source);
  void write_companions(const PendingFolder& folder) const;

  ModelFiles files_;
  ModelPlan plan_;
  Companions companions_;
  Json config_;
  std::map<std::string, float> amaxes_;
};

/// "a router: 4; outside the language model: 72". Empty if the plan keeps nothing.
std::string reasons_for_keeping(const ModelPlan& plan);

}  // namespace matmill::checkpoint
