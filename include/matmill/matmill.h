/* The C ABI. Each type and function mirrors the one of the same name in the C++ headers, which describe them fully.
 *
 * Start every struct from zeros. Later versions give meaning only to fields named `reserved`, where zero keeps today's
 * behaviour; this version refuses any other value. No function throws, prints or exits. A context or options pointer
 * may be null, for the defaults. */
#ifndef MATMILL_MATMILL_H
#define MATMILL_MATMILL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef int32_t matmill_status;
enum {
  MATMILL_OK,
  MATMILL_INVALID_ARGUMENT,
  MATMILL_UNSUPPORTED,
  MATMILL_UNAVAILABLE,
  MATMILL_OUT_OF_MEMORY,
  MATMILL_INTERNAL
};

/* The message of this thread's latest failure. It is valid until the thread's next failure. */
const char* matmill_last_error(void);
const char* matmill_version(void);

/* ---- Descriptions ---- */

/* A CUDA ordinal, or MATMILL_CPU. */
typedef int32_t matmill_device;
enum { MATMILL_CPU = -1 };

typedef int32_t matmill_dtype;
enum {
  MATMILL_F32,
  MATMILL_F16,
  MATMILL_BF16,
  MATMILL_E4M3,
  MATMILL_E5M2,
  MATMILL_E2M1,
  MATMILL_U4,
  MATMILL_E8M0,
  MATMILL_U8,
  MATMILL_I32,
  MATMILL_I64
};

typedef int32_t matmill_encoding;
enum {
  MATMILL_ENCODING_PLAIN,
  MATMILL_ENCODING_FP8_TENSOR,
  MATMILL_ENCODING_FP8_ROW,
  MATMILL_ENCODING_FP8_GROUP,
  MATMILL_ENCODING_FP8_BLOCK,
  MATMILL_ENCODING_INT4,
  MATMILL_ENCODING_NVFP4,
  MATMILL_ENCODING_MXFP4,
  MATMILL_ENCODING_MXFP8
};

typedef struct matmill_view {
  void* data;
  matmill_dtype type;
  int32_t reserved;
  int64_t batch_stride, row_stride, col_stride; /* in elements */
} matmill_view;

typedef struct matmill_tensor {
  matmill_encoding encoding;
  int32_t group_size;
  int64_t batches, rows, cols;
  matmill_view values, scales, zero_points, tensor_scale;
  float tensor_divisor; /* 0 reads as 1 */
  int32_t asymmetric;
  int32_t packed;
  int32_t tensor_scale_per_row;
  int32_t reserved[12];
} matmill_tensor;

typedef struct matmill_storage {
  matmill_encoding encoding;
  matmill_dtype type;     /* plain: the values' type; int4: the scales' type */
  matmill_dtype fp8_type; /* MATMILL_E4M3 or MATMILL_E5M2 */
  int32_t group_size;     /* int4: 32, 64, 128, or 0 for a whole row */
  int32_t asymmetric;
  int32_t reserved[7];
} matmill_storage;

/* What the library knows of an encoding. A set of types has bit t for each matmill_dtype t. */
typedef struct matmill_encoding_traits {
  const char* name;
  uint32_t value_types, scale_types;
  int32_t block_rows, block_cols; /* the values that share a scale; 0 for all */
  int32_t grouped;                /* a block has group_size columns instead */
  int32_t zero_points;            /* it may be asymmetric */
  int32_t tensor_scale;
  int32_t packs;
  int32_t reserved[6];
} matmill_encoding_traits;

/* A pairing of x and w that the products take. */
typedef struct matmill_format_traits {
  const char* name;
  matmill_encoding x, w;
  uint32_t plain_types;   /* of a plain x, and of a plain w */
  uint32_t other_weights; /* bit e for each matmill_encoding e that may stand in for w */
  int32_t reserved[10];
} matmill_format_traits;

/* The tables are static. That of encodings is indexed by matmill_encoding. */
matmill_status matmill_encodings(const matmill_encoding_traits** table, size_t* count);
matmill_status matmill_formats(const matmill_format_traits** table, size_t* count);

matmill_status matmill_matrix(const void* data, matmill_dtype type, int64_t rows, int64_t cols, matmill_tensor* result);
matmill_status matmill_transposed(const matmill_tensor* tensor, matmill_tensor* result);
matmill_status matmill_describe(const matmill_storage* storage, int64_t batches, int64_t rows, int64_t cols,
                                matmill_tensor* result);
matmill_status matmill_storage_bytes(const matmill_tensor* tensor, size_t* bytes);
/* Sets the tensor's pointers. */
matmill_status matmill_place(matmill_tensor* tensor, void* storage);

/* ---- Products ---- */

typedef int32_t matmill_backend;
enum {
  MATMILL_BACKEND_AUTOMATIC,
  MATMILL_BACKEND_HOPPER,
  MATMILL_BACKEND_CUBLASLT,
  MATMILL_BACKEND_GENERIC,
  MATMILL_BACKEND_CPU,
  MATMILL_BACKEND_MMA
};

typedef int32_t matmill_grouping;
enum {
  MATMILL_GROUPING_NONE,
  MATMILL_GROUPING_OFFSETS,
  MATMILL_GROUPING_STARTS,
  MATMILL_GROUPING_ENDS,
  MATMILL_GROUPING_ALIGNED,
  MATMILL_GROUPING_MASKED
};

typedef struct matmill_options {
  matmill_backend backend;
  int32_t allow_tf32;
  int32_t fast_accumulation;
  int32_t constant_weights;
  int32_t batch_invariant;
  int32_t max_sms; /* 0 for all */
  int32_t reserved[10];
} matmill_options;

typedef int32_t matmill_activation;
enum {
  MATMILL_ACTIVATION_NONE,
  MATMILL_ACTIVATION_GELU,
  MATMILL_ACTIVATION_GELU_TANH,
  MATMILL_ACTIVATION_SWIGLU,
  MATMILL_ACTIVATION_SILU,
  MATMILL_ACTIVATION_RELU2,
  MATMILL_ACTIVATION_GEGLU,
  MATMILL_ACTIVATION_GEGLU_TANH,
  MATMILL_ACTIVATION_REGLU2
};

typedef struct matmill_swiglu_parameters {
  float slope; /* 0 reads as 1 */
  float limit; /* 0 for none */
  float up_offset;
} matmill_swiglu_parameters;

/* out[b, m, n] = activation(x[b, m, k] * w[b, n, k]^T + bias[b, n]) */
typedef struct matmill_problem {
  matmill_device device;
  matmill_grouping grouping;
  const int32_t* group_index;
  matmill_tensor x, w, out;
  matmill_view bias;
  matmill_options options;
  matmill_activation activation;
  int32_t accumulate; /* add what out held */
  matmill_swiglu_parameters swiglu;
  matmill_encoding quantize_x; /* the encoding that the call gives a plain x */
  const float* x_amax;         /* its static scale, or null */
  int32_t zero_unowned_rows;
  int32_t groups_divide_k;
  int32_t reserved[22];
} matmill_problem;

typedef struct matmill_moe_problem {
  matmill_device device;
  int32_t top_k;
  matmill_tensor x, w_gate_up, w_down, out;
  matmill_view topk_ids, topk_weights;
  const int32_t* expert_map;
  int32_t global_experts;
  int32_t weight_only; /* the opposite of MoeProblem::quantize_activations */
  matmill_options options;
  matmill_activation activation; /* 0 reads as MATMILL_ACTIVATION_SWIGLU */
  matmill_swiglu_parameters swiglu;
  matmill_view gate_up_bias, down_bias;
  const float* activation_amax;
  const int32_t *gate_up_order, *down_order;
  int32_t weights_on_input;
  int16_t fp8_activations;
  int16_t reserved[1];
} matmill_moe_problem;

typedef struct matmill_context {
  void* stream;
  void* workspace;
  size_t workspace_bytes;
  int64_t reserved[1];
} matmill_context;

/* The strings are valid until this thread's next explanation. */
typedef struct matmill_explanation {
  matmill_backend backend;
  int32_t reserved[5];
  const char* backend_name;
  const char* format; /* "fp8-block", "nvfp4-a16" and so on */
  const char* config;
  const char* reason;
} matmill_explanation;

matmill_status matmill_workspace_bytes(const matmill_problem* problem, size_t* bytes);
matmill_status matmill_matmul(const matmill_problem* problem, const matmill_context* context);
matmill_status matmill_warm(const matmill_problem* problem);
matmill_status matmill_explain(const matmill_problem* problem, matmill_explanation* result);

matmill_status matmill_moe_workspace_bytes(const matmill_moe_problem* problem, size_t* bytes);
matmill_status matmill_moe(const matmill_moe_problem* problem, const matmill_context* context);
matmill_status matmill_moe_warm(const matmill_moe_problem* problem);
matmill_status matmill_moe_explain(const matmill_moe_problem* problem, matmill_explanation* result);

typedef struct matmill_addresses {
  void *values, *scales, *zero_points, *tensor_scale;
} matmill_addresses;

/* All that changes between calls of one shape. */
typedef struct matmill_call {
  matmill_addresses x, w;
  void* out;
  void* bias;
  const int32_t* group_index;
  matmill_context context;
  void* out_scales; /* of an fp8-group out */
  const float* x_amax;
  int64_t reserved[2];
} matmill_call;

/* matmill_matmul() with the call's pointers in place of the problem's: a binding can fill in one problem per shape,
 * and share it between threads. */
matmill_status matmill_matmul_at(const matmill_problem* problem, const matmill_call* call);

/* The same for a layer. */
typedef struct matmill_moe_call {
  matmill_addresses w_gate_up, w_down;
  void *x, *out, *topk_ids, *topk_weights;
  const int32_t* expert_map;
  void *gate_up_bias, *down_bias;
  const float* activation_amax;
  const int32_t *gate_up_order, *down_order;
  matmill_context context;
  int64_t reserved[4];
} matmill_moe_call;

matmill_status matmill_moe_at(const matmill_moe_problem* problem, const matmill_moe_call* call);

typedef int32_t matmill_pass;
enum { MATMILL_PASS_FORWARD, MATMILL_PASS_BACKWARD };

/* As in matmill/training.hpp. */
typedef struct matmill_moe_pass_problem {
  matmill_moe_problem layer;
  matmill_view kept;
  struct {
    matmill_view x, topk_weights, w_gate_up, w_down, gate_up_bias, down_bias;
  } gradients;
  matmill_pass pass;
  int32_t reserved[31];
} matmill_moe_pass_problem;

matmill_status matmill_moe_pass_workspace_bytes(const matmill_moe_pass_problem* problem, size_t* bytes);
matmill_status matmill_moe_pass(const matmill_moe_pass_problem* problem, const matmill_context* context);
matmill_status matmill_moe_pass_warm(const matmill_moe_pass_problem* problem);
matmill_status matmill_moe_pass_explain(const matmill_moe_pass_problem* problem, matmill_explanation* result);

typedef struct matmill_workspace matmill_workspace;

matmill_status matmill_workspace_create(matmill_device device, matmill_workspace** result);
matmill_status matmill_workspace_context(matmill_workspace* workspace, size_t bytes, void* stream,
                                         matmill_context* result);
void matmill_workspace_destroy(matmill_workspace* workspace);

/* ---- Quantizing, decoding and packing ---- */

typedef int32_t matmill_scale_rule;
enum {
  MATMILL_SCALE_AUTOMATIC,
  MATMILL_SCALE_STATIC_6,
  MATMILL_SCALE_STATIC_4,
  MATMILL_SCALE_MSE,
  MATMILL_SCALE_MAE,
  MATMILL_SCALE_ABS_MAX,
  MATMILL_SCALE_OCP_FLOOR,
  MATMILL_SCALE_UE8M0,
  MATMILL_SCALE_DEEPGEMM_2025,
  MATMILL_SCALE_SEARCH
};

typedef int32_t matmill_rounding;
enum { MATMILL_ROUND_NEAREST, MATMILL_ROUND_STOCHASTIC, MATMILL_ROUND_STOCHASTIC_UNBIASED };

typedef struct matmill_delayed_scaling {
  float* scale; /* null: current scaling */
  float* amax_history;
  int32_t history_length;
  int32_t margin;
  int32_t most_recent;
  int32_t reserved[3];
} matmill_delayed_scaling;

typedef struct matmill_quantize_options {
  matmill_scale_rule scale_rule;
  matmill_rounding rounding;
  uint64_t seed;
  const float* amax;
  matmill_delayed_scaling delayed;
  int32_t transpose;
  int32_t hadamard;
  int32_t square_blocks;
  int32_t importance_per_batch;
  const float* importance;
  float least_amax; /* 0 reads as 1e-4 */
  int32_t reserved[9];
} matmill_quantize_options;

matmill_status matmill_describe_quantized(const matmill_storage* storage, const matmill_tensor* source,
                                          const matmill_quantize_options* options, matmill_tensor* result);
matmill_status matmill_quantize_workspace_bytes(matmill_device device, const matmill_tensor* source,
                                                const matmill_tensor* target, const matmill_quantize_options* options,
                                                size_t* bytes);
matmill_status matmill_quantize(matmill_device device, const matmill_tensor* source, const matmill_tensor* target,
                                const matmill_quantize_options* options, const matmill_context* context);
matmill_status matmill_quantize_both_ways(matmill_device device, const matmill_tensor* source,
                                          const matmill_tensor* target, const matmill_tensor* transposed_target,
                                          const matmill_quantize_options* options, const matmill_context* context);
matmill_status matmill_dequantize(matmill_device device, const matmill_tensor* source, const matmill_tensor* target,
                                  const matmill_context* context);

matmill_status matmill_describe_packed(const matmill_tensor* weight, matmill_tensor* result);
matmill_status matmill_describe_unpacked(const matmill_tensor* weight, matmill_tensor* result);
matmill_status matmill_pack(matmill_device device, const matmill_tensor* source, const matmill_tensor* target,
                            const matmill_context* context);
matmill_status matmill_unpack(matmill_device device, const matmill_tensor* source, const matmill_tensor* target,
                              const matmill_context* context);

matmill_status matmill_swizzled_scale_bytes(const matmill_tensor* tensor, size_t* bytes);
matmill_status matmill_swizzle_scales(matmill_device device, const matmill_tensor* source, void* swizzled,
                                      const matmill_context* context);
matmill_status matmill_unswizzle_scales(matmill_device device, const void* swizzled, const matmill_tensor* target,
                                        const matmill_context* context);

/* As in matmill/tuning.hpp. NULL is like "". */
matmill_status matmill_use_tuning(const char* path);
matmill_status matmill_tuning_hits(int64_t* calls, int64_t* hits);
matmill_status matmill_record_problems(const char* path);

/* ---- Checkpoints ---- */

typedef struct matmill_checkpoint matmill_checkpoint;

/* Its pointers are valid until matmill_loaded_weight_free(). */
typedef struct matmill_loaded_weight {
  matmill_tensor tensor;
  int64_t dimensions;
  int64_t shape[8];
  const int32_t* column_order; /* null unless x's columns must be gathered in this order */
  void* storage;
  void* owner; /* the library's */
  int64_t reserved[8];
} matmill_loaded_weight;

typedef struct matmill_named_array {
  const char* name;
  const char* dtype; /* as safetensors spells it */
  int64_t dimensions;
  int64_t shape[8];
  const void* data; /* in host memory, which must outlive the checkpoint */
  int64_t reserved[4];
} matmill_named_array;

matmill_status matmill_checkpoint_open(const char* path, matmill_checkpoint** result);
/* `quantization_config` is JSON. NULL is like "". */
matmill_status matmill_checkpoint_open_arrays(const matmill_named_array* arrays, size_t count,
                                              const char* quantization_config, matmill_checkpoint** result);
/* The names are valid until the checkpoint is closed. */
matmill_status matmill_checkpoint_names(const matmill_checkpoint* checkpoint, const char* const** names, size_t* count);
matmill_status matmill_checkpoint_load(const matmill_checkpoint* checkpoint, const char* name,
                                       matmill_loaded_weight* result);
void matmill_checkpoint_close(matmill_checkpoint* checkpoint);
void matmill_loaded_weight_free(matmill_loaded_weight* weight);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
