// The fake cuBLASLt. Its heuristic takes anything, so that whatever route comes first must pass the product's rules.
#include <cublasLt.h>

#include <bit>
#include <cstring>
#include <map>

#include "driver/fake/rules.hpp"

struct cublasLtContext {
  int device;
};

namespace matmill::fake {
namespace {

/// What every kind of descriptor is here.
struct Descriptor {
  std::map<int, std::uint64_t> attributes;

  [[nodiscard]] std::uint64_t get(int attribute, std::uint64_t fallback = 0) const {
    const auto found = attributes.find(attribute);
    return found == attributes.end() ? fallback : found->second;
  }
  [[nodiscard]] const void* pointer(int attribute) const { return std::bit_cast<const void*>(get(attribute)); }
};

/// Of the grouped mode, which is later than our headers.
enum GroupedLayoutAttribute { kRowsArray = 9, kColsArray, kLeadingArray };
enum GroupedOperationAttribute { kAlphaBatchStride = 39, kBetaBatchStride };
enum GroupedPreference { kMeanDepth = 13, kMeanRowsOfD, kMeanColsOfD };

/// The words of a cublasLtMatmulAlgo_t.
enum AlgorithmWord { kSplits, kWorkspaceBytes, kAlignmentA, kAlignmentB, kAlignmentD };

const Descriptor& view(const void* handle) {
  demand(handle != nullptr, "a descriptor is valid");
  return *static_cast<const Descriptor*>(handle);
}

cublasStatus_t serve_library(const char* function, const std::function<void()>& body) {
  return static_cast<cublasStatus_t>(serve(function, CUBLAS_STATUS_INVALID_VALUE, body));
}

template <class Handle>
cublasStatus_t create(const char* function, Handle* handle, const Descriptor& descriptor = {}) {
  return serve_library(function, [&] { *handle = reinterpret_cast<Handle>(new Descriptor(descriptor)); });
}

cublasStatus_t destroy(void* handle) {
  delete static_cast<Descriptor*>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set(const char* function, void* handle, int attribute, const void* value, std::size_t size,
                   std::size_t documented_size) {
  return serve_library(function, [&] {
    demand(size == documented_size, "an attribute has its documented size");
    std::memcpy(&(static_cast<Descriptor*>(handle)->attributes[attribute] = 0), value, size);
  });
}

std::size_t size_of(cublasLtMatmulDescAttributes_t attribute) {
  switch (static_cast<int>(attribute)) {
    case CUBLASLT_MATMUL_DESC_FAST_ACCUM: return 1;
    case kAlphaBatchStride:
    case kBetaBatchStride:
    case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER:
    case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER:
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
    case CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE: return 8;
    default: return 4;
  }
}

std::uint64_t bits_of(std::uint64_t type) {
  if (type == CUDA_R_16F || type == CUDA_R_16BF) return 16;
  return type == CUDA_R_32F ? 32 : type == CUDA_R_4F_E2M1 ? 4 : 8;
}

std::uint64_t bytes_of(std::uint64_t count, std::uint64_t type) { return (count * bits_of(type) + 7) / 8; }

bool has_tiled_scales(std::uint64_t mode) {
  return mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3 || mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0;
}

/// What dense and grouped products both ask.
void check_types(const Descriptor& operation, std::uint64_t a, std::uint64_t b, std::uint64_t d) {
  const int card = machine().compute_capability;
  const std::uint64_t mode = operation.get(CUBLASLT_MATMUL_DESC_A_SCALE_MODE);
  if (bits_of(a) > 8) {
    demand(!operation.pointer(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER), "only FP8 and FP4 have scales");
    return demand(a == b && (d == a || d == CUDA_R_32F), "the types go together");
  }
  demand(card >= 89, "the card has FP8 tensor cores");
  demand(bits_of(b) == bits_of(a) && (a != CUDA_R_8F_E5M2 || b != CUDA_R_8F_E5M2), "the types go together");
  demand(operation.get(CUBLASLT_MATMUL_DESC_TRANSA) == CUBLAS_OP_T &&
             operation.get(CUBLASLT_MATMUL_DESC_TRANSB) == CUBLAS_OP_N,
         "FP8 and FP4 operands are contiguous along k");
  demand((bits_of(a) == 4) == (mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3),
         "FP4, and nothing else, has E4M3 scales");
  if (has_tiled_scales(mode)) {
    demand(card >= 100 && machine().cublaslt_version >= 120800, "tiled scales need Blackwell and version 12.8");
    demand(mode == operation.get(CUBLASLT_MATMUL_DESC_B_SCALE_MODE), "both operands have such scales");
  } else if (mode != CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F) {
    demand(card == 90 && machine().cublaslt_version >= 120900,
           "vectors and blocks of floats need Hopper and version 12.9");
  }
}

struct Matrix {
  std::uint64_t type, rows, cols, leading, batches, batch_stride;

  Matrix(const void* data, const Descriptor& layout, std::uint64_t alignment)
      : type(layout.get(CUBLASLT_MATRIX_LAYOUT_TYPE)),
        rows(layout.get(CUBLASLT_MATRIX_LAYOUT_ROWS)),
        cols(layout.get(CUBLASLT_MATRIX_LAYOUT_COLS)),
        leading(layout.get(CUBLASLT_MATRIX_LAYOUT_LD)),
        batches(layout.get(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1)),
        batch_stride(layout.get(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET)) {
    demand(rows > 0 && cols > 0 && leading >= rows, "the leading dimension covers a column");
    demand(is_multiple(data, alignment) && bytes_of(batch_stride, type) % alignment == 0,
           "a matrix is as aligned as the heuristic was told");
    demand_memory(data, bytes_of((batches - 1) * batch_stride + (cols - 1) * leading + rows, type),
                  "a matrix lies within one allocation");
  }

  [[nodiscard]] bool has_vector_columns(const void* data) const {
    return is_multiple(data, 16) && leading * bits_of(type) % 128 == 0 && rows * bits_of(type) % 128 == 0;
  }
};

/// Of an FP8 or FP4 operand, which is k by `outer`.
void check_scales(const void* scales, std::uint64_t mode, std::uint64_t k, std::uint64_t outer) {
  const std::uint64_t blocks = (k + 127) / 128;
  std::uint64_t count = 1;
  demand(mode == CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F || is_multiple(scales, 16), "scales are aligned to 16 bytes");
  if (has_tiled_scales(mode)) {  // whole tiles of 512 bytes
    count = (outer + 127) / 128 * (mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3 ? (k + 63) / 64 : blocks) * 128;
  } else if (mode != CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F) {
    demand(mode == CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F || outer % 4 == 0, "block scales need m and n in fours");
    count = mode == CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F ? outer
            : mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F  ? outer * blocks
                                                               : (outer + 127) / 128 * ((blocks + 3) / 4 * 4);
  }
  demand_memory(scales, count * sizeof(float), "scales lie within one allocation");
}

void check_bias(const Descriptor& operation, const Matrix& out) {
  const std::uint64_t count = (out.batches - 1) * operation.get(CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE) + out.rows;
  const void* bias = operation.pointer(CUBLASLT_MATMUL_DESC_BIAS_POINTER);
  demand(is_multiple(bias, 16), "the bias is as aligned as the heuristic's was");
  demand_memory(bias, bytes_of(count, operation.get(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, out.type)),
                "the bias lies within one allocation");
}

/// The arrays lie on the card, so neither the library nor this fake can check what they hold.
void check_groups(const Descriptor& operation, std::initializer_list<const void*> arrays, const Descriptor& a,
                  const Descriptor& b, const Descriptor& d) {
  const std::uint64_t groups = d.get(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
  const std::uint64_t type = a.get(CUBLASLT_MATRIX_LAYOUT_TYPE);
  const auto check_pointers = [&](const void* array) {
    demand(is_multiple(array, 16), "an array of pointers is aligned to 16 bytes");
    demand_memory(array, groups * sizeof(void*), "an array of pointers lies within one allocation");
  };
  demand(machine().compute_capability / 10 == 10 || machine().compute_capability == 110,
         "an alpha for each group needs compute capability 10.x or 11.0");
  demand(machine().cublaslt_version >= (bits_of(type) == 4 ? 130400 : 130300),
         "groups need version 13.3, and in FP4 13.4");
  demand(type != CUDA_R_32F && (bits_of(type) > 4 || d.get(CUBLASLT_MATRIX_LAYOUT_TYPE) != CUDA_R_16F),
         "groups have such types");
  demand(operation.get(CUBLASLT_MATMUL_DESC_POINTER_MODE) == CUBLASLT_POINTER_MODE_DEVICE &&
             operation.get(kAlphaBatchStride) == 1 && operation.get(kBetaBatchStride) == 1 &&
             operation.get(CUBLASLT_MATMUL_DESC_EPILOGUE) == 0,
         "the fake knows only groups with their own alpha and beta, and no bias");
  for (const Descriptor* layout : {&a, &b, &d}) {
    demand(layout->get(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) == groups, "all matrices have the same groups");
    for (const int sizes : {kRowsArray, kColsArray, kLeadingArray}) {
      demand_memory(layout->pointer(sizes), groups * sizeof(std::int32_t),
                    "an array of sizes lies within one allocation");
    }
  }
  const auto outer_and_k = [&](const Descriptor& layout, bool k_first) {
    return std::pair{layout.get(k_first ? kColsArray : kRowsArray), layout.get(k_first ? kRowsArray : kColsArray)};
  };
  const auto [rows, a_k] = outer_and_k(a, operation.get(CUBLASLT_MATMUL_DESC_TRANSA) == CUBLAS_OP_T);
  const auto [cols, b_k] = outer_and_k(b, operation.get(CUBLASLT_MATMUL_DESC_TRANSB) == CUBLAS_OP_N);
  demand(rows == d.get(kRowsArray) && cols == d.get(kColsArray) && a_k == b_k, "the shapes agree");
  for (const void* array : arrays) check_pointers(array);
  if (!has_tiled_scales(operation.get(CUBLASLT_MATMUL_DESC_A_SCALE_MODE))) return;
  check_pointers(operation.pointer(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER));
  check_pointers(operation.pointer(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER));
}

}  // namespace

extern "C" {

std::size_t cublasLtGetVersion() { return machine().cublaslt_version; }

const char* cublasLtGetStatusName(cublasStatus_t /*status*/) { return "FAKE_ERROR"; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return serve_library(__func__, [&] {
    static cublasLtContext handles[] = {{0}, {1}};
    demand_safety_from_capture();
    *handle = &handles[current_device()];
  });
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t cols, int64_t leading) {
  return create(__func__, layout,
                {{{CUBLASLT_MATRIX_LAYOUT_TYPE, type},
                  {CUBLASLT_MATRIX_LAYOUT_ROWS, rows},
                  {CUBLASLT_MATRIX_LAYOUT_COLS, cols},
                  {CUBLASLT_MATRIX_LAYOUT_LD, leading}}});
}

cublasStatus_t cublasLtGroupedMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, int groups,
                                                 const void* rows, const void* cols, const void* leading) {
  return create(__func__, layout,
                {{{CUBLASLT_MATRIX_LAYOUT_TYPE, type},
                  {CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, groups},
                  {kRowsArray, std::bit_cast<std::uint64_t>(rows)},
                  {kColsArray, std::bit_cast<std::uint64_t>(cols)},
                  {kLeadingArray, std::bit_cast<std::uint64_t>(leading)}}});
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t /*compute*/,
                                        cudaDataType_t /*scale*/) {
  return create(__func__, operation);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(__func__, preference);
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy(layout); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) { return destroy(operation); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) { return destroy(preference); }

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute, const void* value,
                                                std::size_t size) {
  return set(__func__, layout, attribute, value, size, attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT ? 4 : 8);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, std::size_t size) {
  return set(__func__, operation, attribute, value, size, size_of(attribute));
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute, const void* value,
                                                    std::size_t size) {
  return set(
      __func__, preference, attribute, value, size,
      attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES || static_cast<int>(attribute) >= kMeanDepth ? 8 : 4);
}

/// Proposes one algorithm that splits k in three, and one that does not split it.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t /*operation*/,
                                              cublasLtMatrixLayout_t /*a*/, cublasLtMatrixLayout_t /*b*/,
                                              cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t /*d*/,
                                              cublasLtMatmulPreference_t preference, int /*most*/,
                                              cublasLtMatmulHeuristicResult_t results[], int* count) {
  return serve_library(__func__, [&] {
    const Descriptor& wishes = view(preference);
    *count = 0;
    for (const std::uint64_t splits : {3, 1}) {
      cublasLtMatmulHeuristicResult_t& result = results[(*count)++] = {};
      result.workspaceSize = splits > 1 ? 1000 : 0;
      result.algo = {{splits, result.workspaceSize, wishes.get(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 256),
                      wishes.get(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 256),
                      wishes.get(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 256)}};
    }
  });
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* algorithm,
                                                    cublasLtMatmulAlgoConfigAttributes_t attribute, void* value,
                                                    std::size_t size, std::size_t* written) {
  return serve_library(__func__, [&] {
    demand(size == (attribute == CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID ? 2 : 4),
           "an attribute has its documented size");
    const std::uint64_t setting = attribute == CUBLASLT_ALGO_CONFIG_SPLITK_NUM ? algorithm->data[kSplits] : 0;
    std::memcpy(value, &setting, *written = size);
  });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t descriptor, const void* alpha,
                              const void* a_data, cublasLtMatrixLayout_t a_layout, const void* b_data,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c_data,
                              cublasLtMatrixLayout_t c_layout, void* d_data, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, std::size_t workspace_bytes,
                              cudaStream_t stream) {
  return serve_library(__func__, [&] {
    const Descriptor& operation = view(descriptor);
    demand(handle->device == current_device(), "a handle serves the card that made it");
    demand(c_data == d_data && c_layout == d_layout, "the fake knows only products in place");
    demand(workspace_bytes >= algorithm->data[kWorkspaceBytes] && is_multiple(workspace, 256),
           "the workspace is large enough, and aligned to 256 bytes");
    if (workspace_bytes > 0) demand_memory(workspace, workspace_bytes, "the workspace lies within one allocation");
    const auto type_of = [](const void* layout) { return view(layout).get(CUBLASLT_MATRIX_LAYOUT_TYPE); };
    check_types(operation, type_of(a_layout), type_of(b_layout), type_of(d_layout));
    if (view(d_layout).get(kRowsArray) != 0) {
      check_groups(operation, {a_data, b_data, d_data, alpha, beta}, view(a_layout), view(b_layout), view(d_layout));
      return enqueue(stream, "cublasLtMatmul");
    }
    const Matrix a(a_data, view(a_layout), algorithm->data[kAlignmentA]);
    const Matrix b(b_data, view(b_layout), algorithm->data[kAlignmentB]);
    const Matrix d(d_data, view(d_layout), algorithm->data[kAlignmentD]);
    const bool turns_a = operation.get(CUBLASLT_MATMUL_DESC_TRANSA) == CUBLAS_OP_T;
    const bool turns_b = operation.get(CUBLASLT_MATMUL_DESC_TRANSB) == CUBLAS_OP_T;
    const std::uint64_t k = turns_a ? a.rows : a.cols;
    demand((turns_a ? a.cols : a.rows) == d.rows && (turns_b ? b.rows : b.cols) == d.cols &&
               (turns_b ? b.cols : b.rows) == k && a.batches == d.batches && b.batches == d.batches,
           "the shapes agree");
    if (operation.get(CUBLASLT_MATMUL_DESC_POINTER_MODE) == CUBLASLT_POINTER_MODE_DEVICE) {
      for (const void* factor : {alpha, beta}) demand_memory(factor, sizeof(float), "alpha and beta are on the card");
    }
    if (operation.get(CUBLASLT_MATMUL_DESC_EPILOGUE) == CUBLASLT_EPILOGUE_BIAS) check_bias(operation, d);
    demand(bits_of(a.type) > 8 ||
               (a.has_vector_columns(a_data) && b.has_vector_columns(b_data) && d.has_vector_columns(d_data)),
           "FP8 and FP4 products have columns of whole 16 bytes");
    if (const void* a_scales = operation.pointer(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER)) {
      check_scales(a_scales, operation.get(CUBLASLT_MATMUL_DESC_A_SCALE_MODE), k, d.rows);
      check_scales(operation.pointer(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER),
                   operation.get(CUBLASLT_MATMUL_DESC_B_SCALE_MODE), k, d.cols);
    }
    enqueue(stream, "cublasLtMatmul");
  });
}

}  // extern "C"

}  // namespace matmill::fake
