#include <algorithm>
#include <array>
#include <cstdio>
#include <new>

#include "api/c_types.hpp"
#include "core/problem.hpp"
#include "core/version.hpp"
#include "matmill/checkpoint.hpp"
#include "matmill/matmill.hpp"
#include "matmill/tuning.hpp"

using namespace matmill;

struct matmill_workspace {
  Workspace owner;
};

struct matmill_checkpoint {
  Checkpoint owner;
  std::vector<const char*> names;
};

namespace {

/// Of fixed size, so that reporting a lack of memory needs none.
thread_local std::array<char, 4096> last_error = {};

matmill_status report(matmill_status status, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

template <class Body>
matmill_status guarded(Body body) noexcept {
  try {
    body();
    return MATMILL_OK;
  } catch (const Error& error) {
    return report(static_cast<matmill_status>(error.code()), error.what());
  } catch (const std::bad_alloc&) {
    return report(MATMILL_OUT_OF_MEMORY, "the host is out of memory; use a smaller problem");
  } catch (const std::exception& error) {
    return report(MATMILL_INTERNAL, error.what());
  } catch (...) {
    return report(MATMILL_INTERNAL, "an unknown exception was thrown");
  }
}

template <class P>
matmill_explanation explain_in_c(const P& problem) {
  thread_local Explanation latest;
  latest = explain(problem);
  return {.backend = static_cast<matmill_backend>(latest.backend),
          .reserved = {},
          .backend_name = name(latest.backend).data(),  // names are string literals
          .format = name(format_of(problem)).data(),
          .config = latest.config.c_str(),
          .reason = latest.reason.c_str()};
}

using Conversion = void (*)(Device, const Tensor&, const Tensor&, const Context&);

matmill_status convert(Conversion conversion, matmill_device device, const matmill_tensor* source,
                       const matmill_tensor* target, const matmill_context* context) {
  return guarded(
      [&] { conversion({device}, required(source, "source"), required(target, "target"), or_default(context)); });
}

matmill_status derive(Tensor (*derivation)(const Tensor&), const matmill_tensor* tensor, matmill_tensor* result) {
  return guarded([&] { not_null(result, "result") = to_c(derivation(required(tensor, "tensor"))); });
}

template <const auto& kRows, class C>
matmill_status table_in_c(const C** table, size_t* count) {
  return guarded([&] {
    static const auto rows = [] {
      std::array<C, kRows.size()> converted{};
      std::ranges::transform(kRows, converted.begin(), [](auto row) { return to_c(traits(row)); });
      return converted;
    }();
    not_null(table, "table") = rows.data();
    not_null(count, "count") = rows.size();
  });
}

void hand_over(const Checkpoint& checkpoint, matmill_checkpoint*& result) {
  matmill_checkpoint opened{checkpoint, {}};
  for (const std::string& name : opened.owner.names()) opened.names.push_back(name.c_str());
  result = new matmill_checkpoint(std::move(opened));
}

}  // namespace

const char* matmill_last_error() { return last_error.data(); }

const char* matmill_version() { return kVersion; }

matmill_status matmill_encodings(const matmill_encoding_traits** table, size_t* count) {
  return table_in_c<kEncodings>(table, count);
}

matmill_status matmill_formats(const matmill_format_traits** table, size_t* count) {
  return table_in_c<kFormats>(table, count);
}

matmill_status matmill_matrix(const void* data, matmill_dtype type, int64_t rows, int64_t cols,
                              matmill_tensor* result) {
  return guarded([&] { not_null(result, "result") = to_c(matrix(data, static_cast<DType>(type), rows, cols)); });
}

matmill_status matmill_transposed(const matmill_tensor* tensor, matmill_tensor* result) {
  return derive(transposed, tensor, result);
}

matmill_status matmill_describe(const matmill_storage* storage, int64_t batches, int64_t rows, int64_t cols,
                                matmill_tensor* result) {
  return guarded(
      [&] { not_null(result, "result") = to_c(describe(required(storage, "storage"), batches, rows, cols)); });
}

matmill_status matmill_storage_bytes(const matmill_tensor* tensor, size_t* bytes) {
  return guarded([&] { not_null(bytes, "bytes") = storage_bytes(required(tensor, "tensor")); });
}

matmill_status matmill_place(matmill_tensor* tensor, void* storage) {
  return guarded([&] { *tensor = to_c(place(required(tensor, "tensor"), storage)); });
}

matmill_status matmill_workspace_bytes(const matmill_problem* problem, size_t* bytes) {
  return guarded([&] { not_null(bytes, "bytes") = workspace_bytes(required(problem, "problem")); });
}

matmill_status matmill_matmul(const matmill_problem* problem, const matmill_context* context) {
  return guarded([&] { matmul(required(problem, "problem"), or_default(context)); });
}

matmill_status matmill_matmul_at(const matmill_problem* problem, const matmill_call* call) {
  return guarded([&] {
    const Problem placed = from_c(not_null(problem, "problem"), not_null(call, "call"));
    matmul(placed, from_c(call->context));
  });
}

matmill_status matmill_warm(const matmill_problem* problem) {
  return guarded([&] { warm(required(problem, "problem")); });
}

matmill_status matmill_explain(const matmill_problem* problem, matmill_explanation* result) {
  return guarded([&] { not_null(result, "result") = explain_in_c(required(problem, "problem")); });
}

matmill_status matmill_moe_workspace_bytes(const matmill_moe_problem* problem, size_t* bytes) {
  return guarded([&] { not_null(bytes, "bytes") = workspace_bytes(required(problem, "problem")); });
}

matmill_status matmill_moe(const matmill_moe_problem* problem, const matmill_context* context) {
  return guarded([&] { moe(required(problem, "problem"), or_default(context)); });
}

matmill_status matmill_moe_at(const matmill_moe_problem* problem, const matmill_moe_call* call) {
  return guarded([&] {
    const MoeProblem placed = from_c(not_null(problem, "problem"), not_null(call, "call"));
    moe(placed, from_c(call->context));
  });
}

matmill_status matmill_moe_warm(const matmill_moe_problem* problem) {
  return guarded([&] { warm(required(problem, "problem")); });
}

matmill_status matmill_moe_explain(const matmill_moe_problem* problem, matmill_explanation* result) {
  return guarded([&] { not_null(result, "result") = explain_in_c(required(problem, "problem")); });
}

matmill_status matmill_moe_pass_workspace_bytes(const matmill_moe_pass_problem* problem, size_t* bytes) {
  return guarded([&] { not_null(bytes, "bytes") = workspace_bytes(required(problem, "problem")); });
}

matmill_status matmill_moe_pass(const matmill_moe_pass_problem* problem, const matmill_context* context) {
  return guarded([&] { moe_pass(required(problem, "problem"), or_default(context)); });
}

matmill_status matmill_moe_pass_warm(const matmill_moe_pass_problem* problem) {
  return guarded([&] { warm(required(problem, "problem")); });
}

matmill_status matmill_moe_pass_explain(const matmill_moe_pass_problem* problem, matmill_explanation* result) {
  return guarded([&] { not_null(result, "result") = explain_in_c(required(problem, "problem")); });
}

matmill_status matmill_workspace_create(matmill_device device, matmill_workspace** result) {
  return guarded([&] {
    matmill_workspace*& created = not_null(result, "result");
    created = new matmill_workspace{Workspace(Device{device})};
  });
}

matmill_status matmill_workspace_context(matmill_workspace* workspace, size_t bytes, void* stream,
                                         matmill_context* result) {
  return guarded([&] {
    const Context context = not_null(workspace, "workspace").owner.context(bytes, stream);
    not_null(result, "result") = {context.stream, context.workspace, context.workspace_bytes, {}};
  });
}

void matmill_workspace_destroy(matmill_workspace* workspace) { delete workspace; }

matmill_status matmill_describe_quantized(const matmill_storage* storage, const matmill_tensor* source,
                                          const matmill_quantize_options* options, matmill_tensor* result) {
  return guarded([&] {
    not_null(result, "result") =
        to_c(describe_quantized(required(storage, "storage"), required(source, "source"), or_default(options)));
  });
}

matmill_status matmill_quantize_workspace_bytes(matmill_device device, const matmill_tensor* source,
                                                const matmill_tensor* target, const matmill_quantize_options* options,
                                                size_t* bytes) {
  return guarded([&] {
    not_null(bytes, "bytes") =
        quantize_workspace_bytes({device}, required(source, "source"), required(target, "target"), or_default(options));
  });
}

matmill_status matmill_quantize(matmill_device device, const matmill_tensor* source, const matmill_tensor* target,
                                const matmill_quantize_options* options, const matmill_context* context) {
  return guarded([&] {
    quantize({device}, required(source, "source"), required(target, "target"), or_default(options),
             or_default(context));
  });
}

matmill_status matmill_quantize_both_ways(matmill_device device, const matmill_tensor* source,
                                          const matmill_tensor* target, const matmill_tensor* transposed_target,
                                          const matmill_quantize_options* options, const matmill_context* context) {
  return guarded([&] {
    quantize_both_ways({device}, required(source, "source"), required(target, "target"),
                       required(transposed_target, "transposed_target"), or_default(options), or_default(context));
  });
}

matmill_status matmill_dequantize(matmill_device device, const matmill_tensor* source, const matmill_tensor* target,
                                  const matmill_context* context) {
  return convert(dequantize, device, source, target, context);
}

matmill_status matmill_describe_packed(const matmill_tensor* weight, matmill_tensor* result) {
  return derive(describe_packed, weight, result);
}

matmill_status matmill_describe_unpacked(const matmill_tensor* weight, matmill_tensor* result) {
  return derive(describe_unpacked, weight, result);
}

matmill_status matmill_pack(matmill_device device, const matmill_tensor* source, const matmill_tensor* target,
                            const matmill_context* context) {
  return convert(pack, device, source, target, context);
}

matmill_status matmill_unpack(matmill_device device, const matmill_tensor* source, const matmill_tensor* target,
                              const matmill_context* context) {
  return convert(unpack, device, source, target, context);
}

matmill_status matmill_swizzled_scale_bytes(const matmill_tensor* tensor, size_t* bytes) {
  return guarded([&] { not_null(bytes, "bytes") = swizzled_scale_bytes(required(tensor, "tensor")); });
}

matmill_status matmill_swizzle_scales(matmill_device device, const matmill_tensor* source, void* swizzled,
                                      const matmill_context* context) {
  return guarded([&] { swizzle_scales({device}, required(source, "source"), swizzled, or_default(context)); });
}

matmill_status matmill_unswizzle_scales(matmill_device device, const void* swizzled, const matmill_tensor* target,
                                        const matmill_context* context) {
  return guarded([&] { unswizzle_scales({device}, swizzled, required(target, "target"), or_default(context)); });
}

matmill_status matmill_use_tuning(const char* path) {
  return guarded([&] { use_tuning(path == nullptr ? "" : path); });
}

matmill_status matmill_tuning_hits(int64_t* calls, int64_t* hits) {
  return guarded([&] {
    const TuningHits counts = tuning_hits();
    not_null(calls, "calls") = counts.calls;
    not_null(hits, "hits") = counts.hits;
  });
}

matmill_status matmill_record_problems(const char* path) {
  return guarded([&] { record_problems(path == nullptr ? "" : path); });
}

matmill_status matmill_checkpoint_open(const char* path, matmill_checkpoint** result) {
  return guarded([&] { hand_over(Checkpoint(&not_null(path, "path")), not_null(result, "result")); });
}

matmill_status matmill_checkpoint_open_arrays(const matmill_named_array* arrays, size_t count,
                                              const char* quantization_config, matmill_checkpoint** result) {
  return guarded([&] {
    std::vector<NamedArray> named;
    for (size_t i = 0; i < count; ++i) named.push_back(from_c((&not_null(arrays, "arrays"))[i]));
    hand_over({named, quantization_config == nullptr ? "" : quantization_config}, not_null(result, "result"));
  });
}

matmill_status matmill_checkpoint_names(const matmill_checkpoint* checkpoint, const char* const** names,
                                        size_t* count) {
  return guarded([&] {
    not_null(names, "names") = not_null(checkpoint, "checkpoint").names.data();
    not_null(count, "count") = checkpoint->names.size();
  });
}

matmill_status matmill_checkpoint_load(const matmill_checkpoint* checkpoint, const char* name,
                                       matmill_loaded_weight* result) {
  return guarded([&] {
    matmill_loaded_weight& target = not_null(result, "result");
    auto weight =
        std::make_unique<LoadedWeight>(not_null(checkpoint, "checkpoint").owner.load(&not_null(name, "name")));
    target = {};
    target.tensor = to_c(weight->tensor);
    target.dimensions = std::ssize(weight->shape);
    std::ranges::copy(weight->shape, target.shape);
    if (!weight->column_order.empty()) target.column_order = weight->column_order.data();
    target.storage = weight->storage.get();
    target.owner = weight.release();
  });
}

void matmill_checkpoint_close(matmill_checkpoint* checkpoint) { delete checkpoint; }

void matmill_loaded_weight_free(matmill_loaded_weight* weight) {
  if (weight == nullptr) return;
  delete static_cast<LoadedWeight*>(weight->owner);
  *weight = {};
}
