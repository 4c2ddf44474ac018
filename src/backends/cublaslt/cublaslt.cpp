#include "backends/cublaslt/cublaslt.hpp"

#include <algorithm>
#include <limits>
#include <memory>
#include <utility>

#include "backends/cublaslt/grouped.hpp"
#include "backends/cublaslt/library.hpp"
#include "backends/cublaslt/steps.hpp"
#include "backends/steps/plain_kernel.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"
#include "runtime/device.hpp"

namespace matmill::cublaslt {
namespace {

/// An estimate, not yet measured: staging a weight costs about as much as multiplying it by 100 rows in bf16.
constexpr int64_t kLeastRowsPerWeight = 128;

struct StagingKernels {
  PlainKernel<kernels::StageOperands> copy{"kernels/staging.cuh", "StageOperands"};
  PlainKernel<kernels::WriteAlpha> alpha{"kernels/staging.cuh", "WriteAlpha"};
  PlainKernel<kernels::FinishOutput> finish{"kernels/staging.cuh", "FinishOutput"};
  PlainKernel<kernels::StageBlocks> blocks{"kernels/stage_blocks.cuh", "StageBlocks"};
  PlainKernel<kernels::WriteGroups> groups{"kernels/library_groups.cuh", "WriteGroups"};
  PlainKernel<kernels::FinishGroups> finish_groups{"kernels/library_groups.cuh", "FinishGroups"};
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
  if (steps.blocks[0] || steps.blocks[1]) specs.push_back(staging().blocks.spec());
  if (steps.copies.count > 0) specs.push_back(staging().copy.spec());
  if (steps.finish) specs.push_back(staging().finish.spec());
}

/// An absent card has no heuristic to ask. It gets one nameless algorithm, and so the kernels of its first route.
Shape shape_of(Device device, const Gemm& gemm, const Extent& extent = {}) {
  if (is_absent(device)) return {extent, nullptr, {Algorithm{}}};
  const DeviceScope scope(device);
  const RelaxedCapture relaxed;
  auto operation = std::make_unique<const Operation>(device, gemm);
  std::vector<Algorithm> algorithms = operation->algorithms();
  return {extent, std::move(operation), std::move(algorithms)};
}

/// Null if the library has no algorithm for some piece.
std::shared_ptr<const Prepared> prepare(const Problem& problem, const Plan& plan) {
  const Pieces pieces(problem, plan, nullptr);
  auto prepared = std::make_shared<Prepared>(Prepared{plan, summary(problem, plan), pieces.workspace_bytes(), {}, {}});
  for (int64_t piece = 0; piece < pieces.count(); ++piece) {
    if (prepared->find(pieces.extent(piece)) != prepared->shapes.end()) continue;
    const Steps steps = pieces.steps(piece);
    prepared->shapes.push_back(shape_of(problem.device, steps.gemm, steps.extent));
    if (prepared->shapes.back().algorithms.empty()) return nullptr;
    add_kernels(steps, prepared->kernels);
  }
  return prepared;
}

void stage_blocks(Device device, const std::optional<kernels::StageBlocks::Params>& params, void* stream) {
  if (params) staging().blocks.launch(device, params->grid.blocks(), *params, stream);
}

void stage_operands(Device device, const Steps& steps, void* stream) {
  if (steps.alpha) staging().alpha.launch(device, 1, *steps.alpha, stream);
  for (const std::optional<Decode>& decode : steps.decodes) {
    if (decode) quantizing::dequantize(device, decode->source, decode->target, decode->scales, stream);
  }
  for (const auto& blocks : steps.blocks) stage_blocks(device, blocks, stream);
  if (steps.copies.count > 0) {
    staging().copy.launch(device, kernels::StageOperands::blocks(steps.copies), steps.copies, stream);
  }
}

void launch_pieces(const Prepared& prepared, std::size_t rank, const Problem& problem, const Context& context,
                   void* library_workspace) {
  const Pieces pieces(problem, prepared.plan, context.workspace);
  for (int64_t piece = 0; piece < pieces.count(); ++piece) {
    const Steps steps = pieces.steps(piece);
    const Shape& shape = *prepared.find(steps.extent);
    stage_operands(problem.device, steps, context.stream);
    shape.operation->launch(steps.gemm, shape.algorithm(rank), library_workspace, context.stream);
    if (steps.finish) {
      staging().finish.launch(problem.device, kernels::FinishOutput::blocks(*steps.finish), *steps.finish,
                              context.stream);
    }
  }
}

void launch_groups(const Prepared& prepared, std::size_t rank, const Problem& problem, const Context& context,
                   void* library_workspace) {
  Arena arena(context.workspace);
  const GroupedSteps steps(problem, arena);
  const Shape& shape = prepared.shapes.front();
  stage_blocks(problem.device, steps.x(), context.stream);
  for (int64_t index = 0; index < steps.calls(); ++index) {
    GroupedSteps::Call call = steps.call(index);
    call.gemm.sm_target = prepared.plan.sm_target;
    stage_blocks(problem.device, call.w, context.stream);
    staging().groups.launch(problem.device, kernels::WriteGroups::blocks(call.table), call.table, context.stream);
    shape.operation->launch(call.gemm, shape.algorithm(rank), library_workspace, context.stream);
  }
  if (const auto& finish = steps.finish()) {
    staging().finish_groups.launch(problem.device, finish->grid.blocks(), *finish, context.stream);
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

  void launch(const Problem& problem, const Context& context) const override {
    const RelaxedCapture relaxed;  // the library loads each of its kernels on first use
    void* library_workspace = static_cast<std::byte*>(context.workspace) + prepared_->staging_bytes;
    if (is_grouped(problem)) return launch_groups(*prepared_, rank_, problem, context, library_workspace);
    launch_pieces(*prepared_, rank_, simplified(problem), context, library_workspace);
  }

 private:
  std::shared_ptr<const Prepared> prepared_;
  std::size_t rank_;
  std::size_t library_bytes_ = 0;
};

const char* refusal(const Problem& problem, const GpuInfo& gpu) {
  if (is_grouped(problem) && !has_grouped_mode(gpu.compute_capability))
    return "it takes groups only on compute capability 10.x and 11.0";
  if (problem.options.batch_invariant) return "its order of summation depends on m, so it is not batch-invariant";
  if (problem.epilogue.activation != Activation::none || problem.out.encoding != Encoding::plain) {
    return "it fuses no activation or quantizer";
  }
  if (problem.x.cols == 0) return "it needs k of at least 1";
  const int64_t largest = std::max({problem.x.rows, problem.w.rows, problem.x.cols});
  return largest > std::numeric_limits<std::int32_t>::max() ? "it needs m, n and k below 2^31" : nullptr;
}

Offer candidates_of(const std::shared_ptr<const Prepared>& prepared, Breadth breadth) {
  Offer offered;
  const std::size_t count = breadth == Breadth::all ? prepared->shapes.front().algorithms.size() : 1;
  for (std::size_t rank = 0; rank < count; ++rank) {
    offered.candidates.push_back(std::make_shared<LibraryCandidate>(prepared, rank));
  }
  return offered;
}

Offer no_algorithm() { return {{}, text("version {} has no algorithm for it", version())}; }

Offer offer_grouped(const Problem& problem, std::int32_t sm_target, Breadth breadth) {
  if (const char* reason = grouped_refusal(problem)) return {{}, reason};
  if (!is_absent(problem.device) && !has_groups_of(block_scale_mode(problem))) {
    return {{}, text("groups need version 13.3, or 13.4 for nvfp4, and this is {}", version())};
  }
  Arena arena;
  const GroupedSteps steps(problem, arena);
  auto prepared =
      std::make_shared<Prepared>(Prepared{{}, steps.summary(), arena.used(), {}, {staging().groups.spec()}});
  Gemm gemm = steps.call(0).gemm;
  gemm.sm_target = prepared->plan.sm_target = sm_target;
  if (prepared->shapes.emplace_back(shape_of(problem.device, gemm)).algorithms.empty()) return no_algorithm();
  if (steps.x()) prepared->kernels.push_back(staging().blocks.spec());
  if (steps.finish()) prepared->kernels.push_back(staging().finish_groups.spec());
  return candidates_of(prepared, breadth);
}

}  // namespace

Offer offer(const Problem& given, const GpuInfo& gpu, Breadth breadth) {
  if (const char* reason = refusal(given, gpu)) return {{}, reason};
  const std::int32_t sm_target = given.options.max_sms == gpu.sm_count ? gpu.sm_count : 0;  // a higher limit is none
  if (is_grouped(given)) return offer_grouped(given, sm_target, breadth);
  const Problem problem = simplified(given);
  for (Plan& plan : plans(problem, gpu.compute_capability)) {
    plan.sm_target = sm_target;
    const std::shared_ptr<const Prepared> prepared = prepare(problem, plan);
    if (!prepared) continue;
    // With a 16-bit output, the library rounds the product before it adds the old value.
    const bool rounds_twice = problem.out.values.type != DType::f32;
    if (problem.epilogue.accumulate && (rounds_twice || plan.staged_output || plan.x.late_scale || plan.w.late_scale)) {
      return {{}, "it accumulates only into an output that it writes directly"};
    }
    return candidates_of(prepared, breadth);
  }
  return no_algorithm();
}

bool leads_on_blackwell(const Problem& problem, const GpuInfo& gpu) {
  const bool has_route =
      is_grouped(problem)
          ? has_grouped_mode(gpu.compute_capability)
          : gpu.compute_capability >= 100 && block_scale_mode(problem) != ScaleMode::none && can_stage_blocks(problem);
  return has_route && rows_per_weight(problem) >= kLeastRowsPerWeight;
}

std::vector<KernelSpec> default_kernels(int compute_capability) {
  std::vector specs = {staging().copy.spec(), staging().alpha.spec(), staging().finish.spec()};
  if (compute_capability >= 100) specs.push_back(staging().blocks.spec());
  if (has_grouped_mode(compute_capability))
    specs.insert(specs.end(), {staging().groups.spec(), staging().finish_groups.spec()});
  return specs;
}

}  // namespace matmill::cublaslt
