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
    case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER:
    case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER:
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
    case CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE: return 8;
    default: return 4;
  }
}

std::uint64_t bytes_of(std::uint64_t type) {
  if (type == CUDA_R_32F) return 4;
  return type == CUDA_R_16F || type == CUDA_R_16BF ? 2 : 1;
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
    demand(is_multiple(data, alignment) && batch_stride * bytes_of(type) % alignment == 0,
           "a matrix is as aligned as the heuristic was told");
    demand_memory(data, ((batches - 1) * batch_stride + (cols - 1) * leading + rows) * bytes_of(type),
                  "a matrix lies within one allocation");
  }

  [[nodiscard]] bool has_vector_columns(const void* data) const {
    return is_multiple(data, 16) && leading * bytes_of(type) % 16 == 0 && rows * bytes_of(type) % 16 == 0;
  }
};

/// Of an FP8 operand, which is k by `outer`.
void check_scales(const void* scales, std::uint64_t mode, std::uint64_t k, std::uint64_t outer) {
  const std::uint64_t blocks = (k + 127) / 128;
  std::uint64_t count = 1;
  if (mode != CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F) {
    demand(machine().cublaslt_version >= 120900, "vector and block scales need version 12.9");
    demand(is_multiple(scales, 16), "scales are aligned to 16 bytes");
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
  demand_memory(bias, count * bytes_of(operation.get(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, out.type)),
                "the bias lies within one allocation");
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
  return set(__func__, preference, attribute, value, size,
             attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? 8 : 4);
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
    const Matrix a(a_data, view(a_layout), algorithm->data[kAlignmentA]);
    const Matrix b(b_data, view(b_layout), algorithm->data[kAlignmentB]);
    const Matrix d(d_data, view(d_layout), algorithm->data[kAlignmentD]);
    const bool turns_a = operation.get(CUBLASLT_MATMUL_DESC_TRANSA) == CUBLAS_OP_T;
    const bool turns_b = operation.get(CUBLASLT_MATMUL_DESC_TRANSB) == CUBLAS_OP_T;
    const std::uint64_t k = turns_a ? a.rows : a.cols;
    demand(handle->device == current_device(), "a handle serves the card that made it");
    demand(c_data == d_data && c_layout == d_layout, "the fake knows only products in place");
    demand((turns_a ? a.cols : a.rows) == d.rows && (turns_b ? b.rows : b.cols) == d.cols &&
               (turns_b ? b.cols : b.rows) == k && a.batches == d.batches && b.batches == d.batches,
           "the shapes agree");
    demand(workspace_bytes >= algorithm->data[kWorkspaceBytes] && is_multiple(workspace, 256),
           "the workspace is large enough, and aligned to 256 bytes");
    if (workspace_bytes > 0) demand_memory(workspace, workspace_bytes, "the workspace lies within one allocation");
    if (operation.get(CUBLASLT_MATMUL_DESC_POINTER_MODE) == CUBLASLT_POINTER_MODE_DEVICE) {
      for (const void* factor : {alpha, beta}) demand_memory(factor, sizeof(float), "alpha and beta are on the card");
    }
    if (operation.get(CUBLASLT_MATMUL_DESC_EPILOGUE) == CUBLASLT_EPILOGUE_BIAS) check_bias(operation, d);
    if (bytes_of(a.type) > 1) {
      demand(a.type == b.type && (d.type == a.type || d.type == CUDA_R_32F), "the types go together");
    } else {
      demand(machine().compute_capability >= 89, "the card has FP8 tensor cores");
      demand(bytes_of(b.type) == 1 && (a.type != CUDA_R_8F_E5M2 || b.type != CUDA_R_8F_E5M2), "the types go together");
      demand(turns_a && !turns_b, "FP8 operands are contiguous along k");
      demand(a.has_vector_columns(a_data) && b.has_vector_columns(b_data) && d.has_vector_columns(d_data),
             "FP8 products have columns of whole 16 bytes");
    }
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
