// Every conversion kernel.
#pragma once

#include "kernels/quantize/both_ways.cuh"
#include "kernels/quantize/dequantize.cuh"
#include "kernels/quantize/interleave.cuh"
#include "kernels/quantize/layouts.cuh"
#include "kernels/quantize/owned_rows.cuh"
#include "kernels/quantize/quantize_blocks.cuh"
#include "kernels/quantize/quantize_fp4.cuh"
#include "kernels/quantize/quantize_tensor.cuh"
#include "kernels/quantize/search_int4.cuh"
