#include "backends/cublaslt/library.hpp"

#include <cublasLt.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <optional>
#include <type_traits>

#include "backends/cublaslt/cublaslt.hpp"
#include "core/text.hpp"
#include "matmill/describe.hpp"
#include "runtime/shared_library.hpp"

namespace matmill::cublaslt {
namespace {

constexpr int kMostAlgorithms = 8;
constexpr std::uint64_t kWorkspaceLimit = std::uint64_t{32} << 20;  // what NVIDIA advises, and PyTorch gives, on Hopper

// The grouped mode is later than the oldest headers that build this, so its names are declared here.
constexpr auto kAlphaBatchStride = static_cast<cublasLtMatmulDescAttributes_t>(39);
constexpr auto kBetaBatchStride = static_cast<cublasLtMatmulDescAttributes_t>(40);
// The headers call these three uint32_t, but the library takes only 64 bits.
constexpr auto kMeanDepth = static_cast<cublasLtMatmulPreferenceAttributes_t>(13);
constexpr auto kMeanRowsOfD = static_cast<cublasLtMatmulPreferenceAttributes_t>(14);
constexpr auto kMeanColsOfD = static_cast<cublasLtMatmulPreferenceAttributes_t>(15);
using CreateGroupedLayout = cublasStatus_t(cublasLtMatrixLayout_t*, cudaDataType_t, int groups, const void* rows,
                                           const void* cols, const void* leading_dimensions);

using Addresses = kernels::GroupTable::Addresses;
using Sizes = kernels::GroupTable::Sizes;

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name
#define MATMILL_BOUND(member, symbol) decltype(&symbol) member = bound<decltype(symbol)>(#symbol)

class Api {
  SharedLibrary library_{toolkit_library("cuBLASLt", "libcublasLt", "MATMILL_CUBLASLT", "cublas")};

  template <class Function>
  Function* bound(const char* symbol) const {
    Function* function = nullptr;
    library_.bind(function, symbol);
    return function;
  }

 public:
  MATMILL_BOUND(get_version, cublasLtGetVersion);
  MATMILL_BOUND(status_name, cublasLtGetStatusName);
  MATMILL_BOUND(create, cublasLtCreate);
  MATMILL_BOUND(create_layout, cublasLtMatrixLayoutCreate);
  MATMILL_BOUND(set_layout, cublasLtMatrixLayoutSetAttribute);
  MATMILL_BOUND(destroy_layout, cublasLtMatrixLayoutDestroy);
  MATMILL_BOUND(create_operation, cublasLtMatmulDescCreate);
  MATMILL_BOUND(set_operation, cublasLtMatmulDescSetAttribute);
  MATMILL_BOUND(destroy_operation, cublasLtMatmulDescDestroy);
  MATMILL_BOUND(create_preference, cublasLtMatmulPreferenceCreate);
  MATMILL_BOUND(set_preference, cublasLtMatmulPreferenceSetAttribute);
  MATMILL_BOUND(destroy_preference, cublasLtMatmulPreferenceDestroy);
  MATMILL_BOUND(heuristic, cublasLtMatmulAlgoGetHeuristic);
  MATMILL_BOUND(get_config, cublasLtMatmulAlgoConfigGetAttribute);
  MATMILL_BOUND(matmul, cublasLtMatmul);
  /// Null in an older version.
  CreateGroupedLayout* create_grouped_layout =
      reinterpret_cast<CreateGroupedLayout*>(library_.find("cublasLtGroupedMatrixLayoutCreate"));
};

#undef MATMILL_BOUND

const Api& api() {
  static const Api& loaded = *new Api;  // outlives the candidates that static objects hold
  return loaded;
}

void check(cublasStatus_t status, const char* call) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(status == CUBLAS_STATUS_ALLOC_FAILED ? ErrorCode::out_of_memory : ErrorCode::internal,
       "{} failed with {}; set CUBLASLT_LOG_LEVEL=1 for the library's account", call, api().status_name(status));
}

/// One for each device, never destroyed: cublasLtDestroy synchronises, which would break any capture under way.
cublasLtHandle_t handle_of(Device device) {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const std::lock_guard lock(mutex);
  cublasLtHandle_t& handle = handles[device.index];
  if (handle != nullptr) return handle;
  cublasLtHandle_t created = nullptr;
  const cublasStatus_t status = api().create(&created);
  if (status == CUBLAS_STATUS_NOT_INITIALIZED) {
    fail(ErrorCode::unavailable, "cuBLASLt {} did not start; it may lack memory on the card, or a newer driver",
         version());
  }
  check(status, "cublasLtCreate");
  return handle = created;
}

template <class Pointer>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, cublasStatus_t (*)(Pointer)>;

cudaDataType_t library_type(DType type) {
  switch (type) {
    case DType::f16: return CUDA_R_16F;
    case DType::bf16: return CUDA_R_16BF;
    case DType::e4m3: return CUDA_R_8F_E4M3;
    case DType::e5m2: return CUDA_R_8F_E5M2;
    case DType::e2m1: return CUDA_R_4F_E2M1;
    case DType::f32: return CUDA_R_32F;
    case DType::u4:
    case DType::e8m0:
    case DType::u8:
    case DType::i32:
    case DType::i64: break;
  }
  fail(ErrorCode::internal, "cuBLASLt has no matrices of {}", name(type));
}

cublasLtMatmulMatrixScale_t library_mode(ScaleMode mode) {
  switch (mode) {
    case ScaleMode::per_row: return CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
    case ScaleMode::per_group: return CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
    case ScaleMode::per_block: return CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
    case ScaleMode::nvfp4: return CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3;
    case ScaleMode::mxfp8: return CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0;
    case ScaleMode::none:
    case ScaleMode::scalar: break;
  }
  return CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
}

/// The first version with the mode. An older one is not known to refuse it.
std::size_t version_needed(ScaleMode mode) {
  if (mode == ScaleMode::none || mode == ScaleMode::scalar) return 0;
  return is_swizzled(mode) ? 120800 : 120900;
}

/// The library is column-major, so it sees a row-major matrix as its transpose.
Owned<cublasLtMatrixLayout_t> make_layout(const Matrix& matrix, std::int64_t batches, std::uint64_t rows,
                                          std::uint64_t cols) {
  cublasLtMatrixLayout_t layout = nullptr;
  check(api().create_layout(&layout, library_type(matrix.type), matrix.row_major ? cols : rows,
                            matrix.row_major ? rows : cols, matrix.leading_dimension),
        "cublasLtMatrixLayoutCreate");
  Owned<cublasLtMatrixLayout_t> owned(layout, api().destroy_layout);
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, const auto& value) {
    check(api().set_layout(layout, attribute, &value, sizeof(value)), "cublasLtMatrixLayoutSetAttribute");
  };
  if (batches > 1) {
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<std::int32_t>(batches));
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  }
  return owned;
}

Owned<cublasLtMatrixLayout_t> make_layout(const Matrix& matrix, const kernels::GroupTable& groups, Sizes rows,
                                          Sizes cols, Sizes leading) {
  cublasLtMatrixLayout_t layout = nullptr;
  check(api().create_grouped_layout(&layout, library_type(matrix.type), groups.count,
                                    groups[matrix.row_major ? cols : rows], groups[matrix.row_major ? rows : cols],
                                    groups[leading]),
        "cublasLtGroupedMatrixLayoutCreate");
  return {layout, api().destroy_layout};
}

struct Layouts {
  Owned<cublasLtMatrixLayout_t> w;
  Owned<cublasLtMatrixLayout_t> x;
  Owned<cublasLtMatrixLayout_t> out;
};

Layouts make_layouts(const Gemm& gemm) {
  using enum kernels::GroupTable::Sizes;
  if (gemm.groups.count > 0) {
    return {make_layout(gemm.w, gemm.groups, n, k, w_leading), make_layout(gemm.x, gemm.groups, m, k, x_leading),
            make_layout(gemm.out, gemm.groups, m, n, out_leading)};
  }
  return {make_layout(gemm.w, gemm.batches, gemm.n, gemm.k), make_layout(gemm.x, gemm.batches, gemm.m, gemm.k),
          make_layout(gemm.out, gemm.batches, gemm.m, gemm.n)};
}

/// out^T = w * x^T: w is the library's A and x its B. Null if this version of the library lacks a setting.
Owned<cublasLtMatmulDesc_t> make_operation(const Gemm& gemm) {
  cublasLtMatmulDesc_t operation = nullptr;
  check(api().create_operation(&operation, gemm.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F),
        "cublasLtMatmulDescCreate");
  Owned<cublasLtMatmulDesc_t> owned(operation, api().destroy_operation);
  bool known = api().get_version() >= version_needed(gemm.w.scale_mode);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, const auto& value) {
    // NOLINTNEXTLINE(bugprone-sizeof-expression): some values are pointers
    known = known && api().set_operation(operation, attribute, &value, sizeof(value)) == CUBLAS_STATUS_SUCCESS;
  };
  if (gemm.w.row_major) set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (!gemm.x.row_major) set(CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_T);
  if (gemm.fast_accumulation) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, std::int8_t{1});
  // With a target of 1, cuBLASLt 13.1's heuristic divides by zero for some tf32 products. No cluster is larger than
  // this.
  constexpr std::int32_t kLeastTarget = 16;
  if (gemm.sm_target > 0) set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, std::max(gemm.sm_target, kLeastTarget));
  if (gemm.has_device_alpha || gemm.groups.count > 0)
    set(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
  if (gemm.groups.count > 0) {  // alpha and beta are then arrays of pointers
    set(kAlphaBatchStride, std::int64_t{1});
    set(kBetaBatchStride, std::int64_t{1});
  }
  if (gemm.w.scale_mode != ScaleMode::none && gemm.w.scale_mode != ScaleMode::scalar) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, library_mode(gemm.w.scale_mode));
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, library_mode(gemm.x.scale_mode));
  }
  if (gemm.w.scale_mode != ScaleMode::none) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, gemm.w.scales);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, gemm.x.scales);
  }
  if (gemm.has_bias) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias.data);
    if (gemm.bias.type != gemm.out.type) set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, library_type(gemm.bias.type));
    if (gemm.batches > 1) set(CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, gemm.bias.batch_stride);
  }
  if (!known) owned.reset();
  return owned;
}

/// The heuristic reads a bias's or scale's alignment from its pointer, and takes a null one for none.
Gemm with_stand_in_pointers(Gemm gemm) {
  void* const aligned_to_16 = reinterpret_cast<void*>(0x10010);  // NOLINT(performance-no-int-to-ptr)
  gemm.x.scales = gemm.w.scales = gemm.bias.data = aligned_to_16;
  gemm.groups.address = reinterpret_cast<std::uint64_t>(aligned_to_16);
  return gemm;
}

template <class T>
T setting(const cublasLtMatmulAlgo_t& algorithm, cublasLtMatmulAlgoConfigAttributes_t attribute) {
  T value{};
  std::size_t written = 0;
  check(api().get_config(&algorithm, attribute, &value, sizeof(value), &written),
        "cublasLtMatmulAlgoConfigGetAttribute");
  return value;
}

std::string name_of(const cublasLtMatmulAlgo_t& algorithm) {
  return text("algo={} tile={} stages={} cluster={} option={} split_k={}",
              setting<std::int32_t>(algorithm, CUBLASLT_ALGO_CONFIG_ID),
              setting<std::uint32_t>(algorithm, CUBLASLT_ALGO_CONFIG_TILE_ID),
              setting<std::uint32_t>(algorithm, CUBLASLT_ALGO_CONFIG_STAGES_ID),
              setting<std::uint16_t>(algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID),
              setting<std::uint32_t>(algorithm, CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION),
              setting<std::int32_t>(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM));
}

}  // namespace

struct Operation::Descriptors {
  cublasLtHandle_t handle;
  Gemm gemm;
  Owned<cublasLtMatmulDesc_t> operation;
  Layouts layouts;

  [[nodiscard]] std::vector<Algorithm> ask(cublasLtReductionScheme_t reductions) const;
};

Operation::Operation(Device device, const Gemm& gemm)
    : descriptors_(new Descriptors{handle_of(device), gemm, make_operation(with_stand_in_pointers(gemm)),
                                   make_layouts(with_stand_in_pointers(gemm))}) {}

Operation::~Operation() = default;

std::vector<Algorithm> Operation::Descriptors::ask(cublasLtReductionScheme_t reductions) const {
  cublasLtMatmulPreference_t preference = nullptr;
  check(api().create_preference(&preference), "cublasLtMatmulPreferenceCreate");
  const Owned<cublasLtMatmulPreference_t> owned(preference, api().destroy_preference);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, const auto& value) {
    check(api().set_preference(preference, attribute, &value, sizeof(value)), "cublasLtMatmulPreferenceSetAttribute");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceLimit);
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reductions);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, gemm.w.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, gemm.x.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, gemm.out.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, gemm.out.alignment);
  if (gemm.groups.count > 0) {
    set(kMeanRowsOfD, gemm.n);
    set(kMeanColsOfD, gemm.m);
    set(kMeanDepth, gemm.k);
  }

  const auto& [w, x, out] = layouts;
  std::array<cublasLtMatmulHeuristicResult_t, kMostAlgorithms> results{};
  int count = 0;
  const cublasStatus_t status = api().heuristic(handle, operation.get(), w.get(), x.get(), out.get(), out.get(),
                                                preference, kMostAlgorithms, results.data(), &count);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE ||
      status == CUBLAS_STATUS_ARCH_MISMATCH) {
    return {};
  }
  check(status, "cublasLtMatmulAlgoGetHeuristic");
  std::vector<Algorithm> usable;
  for (int i = 0; i < count; ++i) {
    const cublasLtMatmulHeuristicResult_t& result = results[i];
    if (result.state != CUBLAS_STATUS_SUCCESS) continue;
    const auto splits = setting<std::int32_t>(result.algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
    if (gemm.groups.count > 0 ? splits > 1 : may_drop_tail(gemm.k, splits)) continue;  // a group's k may be any
    if (corrupts_groups(setting<std::uint32_t>(result.algo, CUBLASLT_ALGO_CONFIG_STAGES_ID), gemm)) continue;
    const auto id = setting<std::int32_t>(result.algo, CUBLASLT_ALGO_CONFIG_ID);
    if ((gemm.has_bias && gemm.out.type != DType::f32 && rounds_before_bias(id)) || fails_at_span(id, gemm)) continue;
    usable.push_back(
        {std::bit_cast<decltype(Algorithm::opaque)>(result.algo), result.workspaceSize, name_of(result.algo)});
  }
  return usable;
}

std::vector<Algorithm> Operation::algorithms() const {
  if (!descriptors_->operation) return {};
  std::vector<Algorithm> usable = descriptors_->ask(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  return usable.empty() ? descriptors_->ask(CUBLASLT_REDUCTION_SCHEME_NONE) : usable;
}

void Operation::launch(const Gemm& gemm, const Algorithm& algorithm, void* workspace, void* stream) const {
  const std::array host_alpha_and_beta = {1.0F, gemm.accumulate ? 1.0F : 0.0F};
  const Descriptors& shared = *descriptors_;
  // Bias and scale pointers live in the descriptor, so a call that has any makes its own.
  const bool has_pointers = gemm.has_bias || gemm.w.scale_mode != ScaleMode::none;
  const auto own = has_pointers ? make_operation(gemm) : Owned<cublasLtMatmulDesc_t>(nullptr, nullptr);
  const bool grouped = gemm.groups.count > 0;  // and the addresses of groups' sizes in the layouts
  const auto own_layouts = grouped ? std::optional(make_layouts(gemm)) : std::nullopt;
  const auto& [w, x, out] = grouped ? *own_layouts : shared.layouts;
  const float* factors = gemm.has_device_alpha ? gemm.alpha_and_beta : host_alpha_and_beta.data();
  const void* alpha = grouped ? static_cast<const void*>(gemm.groups[Addresses::alpha]) : factors;
  const void* beta = grouped ? static_cast<const void*>(gemm.groups[Addresses::beta]) : factors + 1;
  const auto algo = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm.opaque);
  const cublasStatus_t status =
      api().matmul(shared.handle, has_pointers ? own.get() : shared.operation.get(), alpha, gemm.w.data, w.get(),
                   gemm.x.data, x.get(), beta, gemm.out.data, out.get(), gemm.out.data, out.get(), &algo,
                   algorithm.workspace_bytes == 0 ? nullptr : workspace, algorithm.workspace_bytes,
                   static_cast<cudaStream_t>(stream));
  if (status == CUBLAS_STATUS_SUCCESS) return;
  check(status, text("cublasLtMatmul for {}x{}x{} with {}", gemm.m, gemm.n, gemm.k, algorithm.name).c_str());
}

bool has_groups_of(ScaleMode mode) {
  return api().create_grouped_layout != nullptr &&
         api().get_version() >= (mode == ScaleMode::nvfp4 ? 130400U : 130300U);
}

bool has_fp8_arithmetic(const Problem& problem) {
  if (problem.x.values.type == DType::e5m2 && problem.w.values.type == DType::e5m2) return false;
  try {
    return problem.w.encoding == Encoding::fp8_tensor || api().get_version() >= version_needed(ScaleMode::per_row);
  } catch (const Error&) {
    return true;  // a missing library is offer()'s to report
  }
}

std::string version() {
  const std::size_t number = api().get_version();
  return text("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
}

}  // namespace matmill::cublaslt
