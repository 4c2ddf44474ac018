#include "backends/cublaslt/cublaslt.hpp"

#include <algorithm>
#include <limits>
#include <memory>
#include <utility>

#include "backends/cublaslt/library.hpp"
#include "backends/cublaslt/steps.hpp"
#include "backends/steps/plain_kernel.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"
#include "runtime/device.hpp"

namespace matmill::cublaslt {
namespace {

struct StagingKernels {
  PlainKernel<kernels::StageOperands> copy{"kernels/staging.cuh", "StageOperands"};
  PlainKernel<kernels::WriteAlpha> alpha{"kernels/staging.cuh", "WriteAlpha"};
  PlainKernel<kernels::FinishOutput> finish{"kernels/staging.cuh", "FinishOutput"};
};

const StagingKernels& staging() {
  static const StagingKernels instance;
  return instance;
}

/// The library's side of all pieces of one extent.
struct Shape {
  Extent extent;
  std::unique_ptr<const Operation> operation;
  std::vector<Algorithm> algorithms;

  /// Smaller last pieces may have fewer algorithms than the first.
  [[nodiscard]] const Algorithm& algorithm(std::size_t rank) const {
    return algorithms[std::min(rank, algorithms.size() - 1)];
  }
};

/// What the candidates of one offer share.
struct Prepared {
  Plan plan;
  std::string summary;
  std::size_t staging_bytes = 0;
  std::vector<Shape> shapes;
  std::vector<KernelSpec> kernels;

  [[nodiscard]] auto find(const Extent& extent) const { return std::ranges::find(shapes, extent, &Shape::extent); }
};

void add_kernels(const Steps& steps, std::vector<KernelSpec>& specs) {
  const auto add = [&](const std::vector<KernelSpec>& more) { specs.insert(specs.end(), more.begin(), more.end()); };
  if (steps.alpha) specs.push_back(staging().alpha.spec());
  for (const std::optional<Decode>& decode : steps.decodes) {
    if (decode) add(quantizing::dequantize_kernels(decode->source, decode->target, decode->scales));
  }
  if (steps.swizzles[0] || steps.swizzles[1]) add(quantizing::swizzle_kernels());
  if (steps.copies.count > 0) specs.push_back(staging().copy.spec());
  if (steps.finish) specs.push_back(staging().finish.spec());
}

/// An absent card has no heuristic to ask. It gets one nameless algorithm, and so the kernels of its first route.
Shape shape_of(Device device, const Steps& steps) {
  if (is_absent(device)) return {steps.extent, nullptr, {Algorithm{}}};
  const DeviceScope scope(device);
  const RelaxedCapture relaxed;
  auto operation = std::make_unique<const Operation>(device, steps.gemm);
  std::vector<Algorithm> algorithms = operation->algorithms();
  return {steps.extent, std::move(operation), std::move(algorithms)};
}

/// Null if the library has no algorithm for some piece.
std::shared_ptr<const Prepared> prepare(const Problem& problem, const Plan& plan) {
  const Pieces pieces(problem, plan, nullptr);
  auto prepared = std::make_shared<Prepared>(Prepared{plan, summary(problem, plan), pieces.workspace_bytes(), {}, {}});
  for (int64_t piece = 0; piece < pieces.count(); ++piece) {
    if (prepared->find(pieces.extent(piece)) != prepared->shapes.end()) continue;
    const Steps steps = pieces.steps(piece);
    prepared->shapes.push_back(shape_of(problem.device, steps));
    if (prepared->shapes.back().algorithms.empty()) return nullptr;
    add_kernels(steps, prepared->kernels);
  }
  return prepared;
}

void stage_operands(Device device, const Steps& steps, void* stream) {
  if (steps.alpha) staging().alpha.launch(device, 1, *steps.alpha, stream);
  for (const std::optional<Decode>& decode : steps.decodes) {
    if (decode) quantizing::dequantize(device, decode->source, decode->target, decode->scales, stream);
  }
  for (const std::optional<Swizzle>& swizzle : steps.swizzles) {
    if (swizzle) quantizing::swizzle_scales(device, swizzle->source, swizzle->target, stream);
  }
  if (steps.copies.count > 0) {
    staging().copy.launch(device, kernels::StageOperands::blocks(steps.copies), steps.copies, stream);
  }
}

class LibraryCandidate final : public Candidate {
 public:
  LibraryCandidate(std::shared_ptr<const Prepared> prepared, std::size_t rank)
      : prepared_(std::move(prepared)), rank_(rank) {
    for (const Shape& shape : prepared_->shapes) {
      library_bytes_ = std::max(library_bytes_, shape.algorithm(rank).workspace_bytes);
    }
  }

  [[nodiscard]] Backend backend() const override { return Backend::cublaslt; }

  [[nodiscard]] std::string config() const override {
    return text("{} #{} {}", prepared_->summary, rank_, prepared_->shapes.front().algorithm(rank_).name);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return prepared_->staging_bytes + library_bytes_; }
  [[nodiscard]] std::vector<KernelSpec> kernels() const override { return prepared_->kernels; }

  void launch(const Problem& given, const Context& context) const override {
    const RelaxedCapture relaxed;  // the library loads each of its kernels on first use
    const Problem problem = simplified(given);
    const Pieces pieces(problem, prepared_->plan, context.workspace);
    void* library_workspace = static_cast<std::byte*>(context.workspace) + prepared_->staging_bytes;
    for (int64_t piece = 0; piece < pieces.count(); ++piece) {
      const Steps steps = pieces.steps(piece);
      const Shape& shape = *prepared_->find(steps.extent);
      stage_operands(problem.device, steps, context.stream);
      shape.operation->launch(steps.gemm, shape.algorithm(rank_), library_workspace, context.stream);
      if (steps.finish) {
        staging().finish.launch(problem.device, kernels::FinishOutput::blocks(*steps.finish), *steps.finish,
                                context.stream);
      }
    }
  }

 private:
  std::shared_ptr<const Prepared> prepared_;
  std::size_t rank_;
  std::size_t library_bytes_ = 0;
};

const char* refusal(const Problem& problem) {
  if (is_grouped(problem)) return "it cannot read group sizes on the device";
  if (problem.options.batch_invariant) return "its order of summation depends on m, so it is not batch-invariant";
  if (problem.epilogue.activation != Activation::none || problem.out.encoding != Encoding::plain) {
    return "it fuses no activation or quantizer";
  }
  if (problem.x.cols == 0) return "it needs k of at least 1";
  const int64_t largest = std::max({problem.x.rows, problem.w.rows, problem.x.cols});
  return largest > std::numeric_limits<std::int32_t>::max() ? "it needs m, n and k below 2^31" : nullptr;
}

}  // namespace

Offer offer(const Problem& given, const GpuInfo& gpu, Breadth breadth) {
  if (const char* reason = refusal(given)) return {{}, reason};
  const Problem problem = simplified(given);
  for (Plan& plan : plans(problem, gpu.compute_capability)) {
    if (problem.options.max_sms == gpu.sm_count) plan.sm_target = gpu.sm_count;  // a higher limit is none
    const std::shared_ptr<const Prepared> prepared = prepare(problem, plan);
    if (!prepared) continue;
    // With a 16-bit output, the library rounds the product before it adds the old value.
    const bool rounds_twice = problem.out.values.type != DType::f32;
    if (problem.epilogue.accumulate && (rounds_twice || plan.staged_output || plan.x.late_scale || plan.w.late_scale)) {
      return {{}, "it accumulates only into an output that it writes directly"};
    }
    Offer offered;
    const std::size_t count = breadth == Breadth::all ? prepared->shapes.front().algorithms.size() : 1;
    for (std::size_t rank = 0; rank < count; ++rank) {
      offered.candidates.push_back(std::make_shared<LibraryCandidate>(prepared, rank));
    }
    return offered;
  }
  return {{}, text("version {} has no algorithm for it", version())};
}

std::vector<KernelSpec> default_kernels() {
  return {staging().copy.spec(), staging().alpha.spec(), staging().finish.spec()};
}

}  // namespace matmill::cublaslt
