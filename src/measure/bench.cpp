#include "measure/bench.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "dispatch/dispatch.hpp"
#include "measure/cases/cost.hpp"
#include "measure/tune/tuner.hpp"

namespace matmill::measure {
namespace {

using report::ResultRow;
using report::Status;

/// How many contenders take turns, and so how many graphs exist at once.
constexpr std::size_t kHeatSize = 16;
/// Beyond this the generic kernel would take most of a run's time.
constexpr double kMostGenericFlops = 2e10;

bool is_cublaslt_default(const Contender& contender) {
  return contender.backend == Backend::cublaslt && contender.is_default;
}

/// Where cuBLASLt lacks a format, nobody would decode the weight at each call. They would keep it in 16 bits.
bool decodes_first(const Contender& contender) {
  return is_cublaslt_default(contender) && contender.config.find("decode-") != std::string::npos;
}

Case in_16_bits(Case spec) {
  spec.format = out_type(spec) == DType::f16 ? Format::fp16 : Format::bf16;
  spec.quantizes_x = spec.static_scales = spec.options.fast_accumulation = false;
  spec.w = {};
  return spec;
}

void set_baseline(ResultRow& row, std::string name, std::optional<double> us, std::optional<double> ci95_us) {
  if (!us || !row.time_us) return;
  row.baseline_name = std::move(name);
  row.baseline_us = us;
  row.baseline_ci95_us = ci95_us;
  row.speedup = *us / *row.time_us;
}

std::string mode_of(const Case& spec, const Method& method) {
  std::string mode;
  const auto add = [&](bool applies, std::string_view word) {
    if (applies) mode += text("{}{}", mode.empty() ? "" : "+", word);
  };
  add(method.sustained, "sustained");
  add(method.eager, "eager");
  add(spec.bias_type.has_value(), "bias");
  for (const std::string& word : mode_words(spec)) add(true, word);
  return mode.empty() ? "default" : mode;
}

ResultRow refused(ResultRow row, std::string reason) {
  row.status = Status::unsupported;
  row.reason = std::move(reason);
  return row;
}

ResultRow naming(ResultRow row, const Contender& contender) {
  row.backend = name(contender.backend);
  row.config = contender.config;
  row.chosen = contender.chosen;
  row.tuned = contender.tuned;
  row.baseline = is_cublaslt_default(contender) && !decodes_first(contender);
  return row;
}

}  // namespace

struct Bench::Entry {
  const Contender& contender;
  ResultRow row;
  Rotation rotation;  ///< set once it has been verified
};

Bench::Bench(Device device, CandidateFilter filter, const Method& method, const tuning::Table* tuning)
    : stream_(device), filter_(std::move(filter)), method_(method), tuning_(tuning), roofline_(stream_) {
  if (method.sustained && !device.is_cpu()) meter_.emplace(device);
}

ResultRow Bench::row_for(const Case& spec) const {
  ResultRow row;
  row.suite = spec.suite;
  row.label = spec.label;
  row.format = spec.task == Task::quantize ? spec.quantizer : name(spec.format);
  row.m = total_rows(spec);
  row.n = spec.n;
  row.k = spec.k;
  row.groups = spec.experts;
  if (spec.grouping != Grouping::none) {
    row.group_rows.resize(spec.experts);
    for (const Segment segment : segments_of(spec)) row.group_rows[segment.expert] += segment.rows;
  }
  if (spec.task == Task::layer || spec.task == Task::chain) row.tokens = spec.m;
  row.mode = mode_of(spec, method_);
  return row;
}

std::vector<Contender> Bench::select(const Case& spec, const Workload& workload, const RowSink& emit) const {
  std::vector<Contender> contenders;
  for (const Backend backend : backends_for(stream_.device())) {
    if (!filter_.admits(backend)) continue;
    Lineup lineup = filter_.narrow(workload.lineup(backend, filter_.breadth));
    if (backend == Backend::generic && !filter_.names(backend)) {
      if (lineup.contenders.empty() || !lineup.contenders.front().chosen) continue;
      if (flops(spec) > kMostGenericFlops) {
        emit(refused(naming(row_for(spec), lineup.contenders.front()),
                     "only the slow generic kernel takes this large problem; name it with --backend to time it"));
        continue;
      }
    }
    if (lineup.contenders.empty() && !lineup.refusal.empty()) {
      ResultRow row = refused(row_for(spec), lineup.refusal);
      row.backend = name(backend);
      emit(row);
    }
    std::ranges::move(lineup.contenders, std::back_inserter(contenders));
  }
  if (tuning_ != nullptr) add_tuned(spec, workload, stream_.device(), *tuning_, contenders);
  return contenders;
}

void Bench::note_shortage(const Case& spec, const Error& error) {
  if (error.code() != ErrorCode::out_of_memory || !shortage_.empty()) return;
  shortage_ = text("{}: {}", summary(spec), error.what());
}

void Bench::admit(const Case& spec, Workload& workload, const Buffer& workspace, int weight_copies, Entry& entry) {
  const Contender& contender = entry.contender;
  try {
    const Verdict verdict =
        verify_rotation(stream_, workload, workspace, contender, weight_copies, method_.eager, entry.rotation);
    entry.row.error = verdict.relative_error;
    entry.row.bound_share = verdict.worst_share;
    if (spec.task == Task::quantize) entry.row.mse = verdict.mean_squared_error;
    entry.row.reason = verdict.fault;
    entry.row.status = verdict.ok() ? Status::ok : Status::wrong;
  } catch (const Error& error) {
    stop_if_faulted(stream_.device(), spec, title_of(contender), error);
    if (error.code() == ErrorCode::unavailable) throw;
    note_shortage(spec, error);
    entry.row = refused(entry.row, error.what());
    if (error.code() != ErrorCode::unsupported && error.code() != ErrorCode::out_of_memory) {
      entry.row.status = Status::wrong;
    }
    workload.verify();  // poisons whatever it wrote
  }
}

void Bench::time(const Case& spec, std::vector<Entry>& heat, int weight_copies) {
  std::vector<Rotation> rotations;
  const Contender* running = nullptr;
  for (const Entry& entry : heat) {
    if (!entry.rotation) continue;
    rotations.emplace_back([&entry, &running] {
      running = &entry.contender;
      entry.rotation();
    });
  }
  std::vector<Timing> timings;
  try {
    timings = time_in_turns(stream_, rotations, weight_copies, method_, meter_ ? &*meter_ : nullptr);
  } catch (const Error& error) {
    stop_if_faulted(stream_.device(), spec, running == nullptr ? "timing" : "timing " + title_of(*running), error);
    throw;
  }
  auto timing = timings.begin();
  for (Entry& entry : heat) {
    if (!entry.rotation) continue;
    const auto [us, power] = *timing++;
    ResultRow& row = entry.row;
    row.time_us = us.median;
    row.ci95_us = us.ci95;
    if (spec.task != Task::quantize) row.tflops = flops(spec) / us.median / 1e6;
    row.gbps = traffic_bytes(spec) / us.median / 1e3;
    row.weight_copies = weight_copies;
    if (!stream_.device().is_cpu()) roofline_.observe(spec, us.median);
    if (!power) continue;
    row.watts = power->watts;
    row.clock_mhz = power->clock_mhz;
    row.joules = power->watts * us.median / 1e6;
  }
}

ResultRow Bench::row_in_16_bits(const Case& spec) {
  const Case plain = in_16_bits(spec);
  if (!baselines_.contains(summary(plain))) {
    try {
      Memory memory(stream_.device());
      const int copies = weight_copies(plain);
      const std::unique_ptr<Workload> workload = make_workload_keeping(plain, memory, copies, baseline_weights_);
      run(plain, *workload, workload->lineup(Backend::cublaslt, Breadth::default_only).contenders, copies,
          [](const ResultRow&) {});
    } catch (const Error& error) {
      if (error.code() != ErrorCode::out_of_memory) throw;
      note_shortage(plain, error);  // the case itself may still fit
      baseline_weights_.reset();
    }
  }
  return baselines_[summary(plain)];
}

void Bench::run(const Case& spec, Workload& workload, std::vector<Contender> contenders, int weight_copies,
                const RowSink& emit) {
  if (contenders.empty()) return;
  // The baseline comes first, and takes turns with the other defaults.
  std::ranges::stable_sort(contenders, {}, [](const Contender& c) {
    return is_cublaslt_default(c) ? 0 : c.is_default || c.tuned ? 1 : 2;
  });
  ResultRow baseline = decodes_first(contenders.front()) ? row_in_16_bits(spec) : ResultRow{};
  workload.prepare();
  const Buffer workspace(stream_.device(),
                         std::ranges::max_element(contenders, {}, &Contender::workspace_bytes)->workspace_bytes);
  const ResultRow blank = row_for(spec);
  const std::size_t heat_size = method_.sustained ? 1 : kHeatSize;
  std::optional<double> untuned_us;
  for (std::size_t first = 0; first < contenders.size(); first += heat_size) {
    std::vector<Entry> heat;
    for (std::size_t i = first; i < std::min(first + heat_size, contenders.size()); ++i) {
      heat.push_back({contenders[i], naming(blank, contenders[i]), {}});
      admit(spec, workload, workspace, weight_copies, heat.back());
    }
    time(spec, heat, weight_copies);
    if (first + heat_size < contenders.size()) workload.verify();  // poisons the output for the next heat
    for (Entry& entry : heat) {
      ResultRow& row = entry.row;
      if (!stream_.device().is_cpu()) row.roofline_us = roofline_.floor_us(spec);
      if (row.baseline) baselines_[summary(spec)] = baseline = row;
      if (has_experts(spec)) {
        set_baseline(row, std::string(report::kRoofline), row.roofline_us, {});
      } else {
        set_baseline(row, "cuBLASLt " + baseline.format, baseline.time_us, baseline.ci95_us);
      }
      if (row.chosen) untuned_us = row.time_us;
      if (row.tuned && row.time_us && untuned_us) row.tuned_speedup = *untuned_us / *row.time_us;
      emit(row);
    }
  }
}

void Bench::run(const Case& spec, const RowSink& emit) {
  const Device device = stream_.device();
  const int copies = device.is_cpu() ? 1 : weight_copies(spec);
  try {
    if (!fits(spec, copies, device)) baseline_weights_.reset();
    Memory memory(device);
    const std::unique_ptr<Workload> workload = make_workload_keeping(spec, memory, copies, weights_, [&] {
      if (!device.is_cpu()) roofline_.floor_us(spec);  // measures its rates
    });
    run(spec, *workload, select(spec, *workload, emit), copies, emit);
  } catch (const Error& error) {
    stop_if_faulted(device, spec, "preparing it", error);
    if (error.code() == ErrorCode::unavailable) throw;
    note_shortage(spec, error);
    ResultRow row = refused(row_for(spec), error.what());
    row.chosen = true;
    if (error.code() == ErrorCode::internal) row.status = Status::wrong;
    emit(row);
  }
}

}  // namespace matmill::measure
