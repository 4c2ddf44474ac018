/* out = x * w^T + bias through the C ABI, on the CPU. On a GPU, set `device` and pass device pointers. */
#include <matmill/matmill.h>
#include <stdio.h>
#include <stdlib.h>

static void check(matmill_status status) {
  if (status == MATMILL_OK) return;
  fprintf(stderr, "%s\n", matmill_last_error());
  exit(1);
}

int main(void) {
  float x[2][3] = {{1, 2, 3}, {4, 5, 6}};
  float w[3][3] = {{1, 0, 0}, {0, 1, 0}, {1, 1, 1}};
  float bias[3] = {0.5F, 0, 0};
  float out[2][3];

  matmill_problem problem = {.device = MATMILL_CPU, .bias = {.data = bias, .type = MATMILL_F32, .col_stride = 1}};
  check(matmill_matrix(x, MATMILL_F32, 2, 3, &problem.x));
  check(matmill_matrix(w, MATMILL_F32, 3, 3, &problem.w));
  check(matmill_matrix(out, MATMILL_F32, 2, 3, &problem.out));
  check(matmill_matmul(&problem, NULL));
  for (int row = 0; row < 2; ++row) printf("%g %g %g\n", out[row][0], out[row][1], out[row][2]);

  problem.w.cols = 2;
  if (matmill_matmul(&problem, NULL) == MATMILL_INVALID_ARGUMENT) puts(matmill_last_error());
  return 0;
}
