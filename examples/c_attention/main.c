/* One decode step over a paged cache, from C, on the CPU.
 *
 * The queries are zero, so each sequence's output is the mean of its values. On a GPU the call is
 * the same, with 16-bit tensors, a device ordinal, a stream, and a workspace of
 * pagewarp_attention_workspace_bytes(). */
#include <pagewarp/pagewarp.h>
#include <stdio.h>

enum { BATCH = 2, PAGES = 4, PAGE_SIZE = 2, PAGES_PER_ROW = 2, DIM = 8 };

/* A view of [outer, tokens, 1 head, DIM] floats. */
static pagewarp_tensor view(float* data, int64_t outer, int64_t tokens) {
  return (pagewarp_tensor){.data = data,
                           .dtype = PAGEWARP_FLOAT32,
                           .device = PAGEWARP_CPU,
                           .rank = 4,
                           .shape = {outer, tokens, 1, DIM},
                           .strides = {tokens * DIM, DIM, DIM, 1}};
}

int main(void) {
  static float q[BATCH][DIM] __attribute__((aligned(16)));
  static float k[PAGES][PAGE_SIZE][DIM] __attribute__((aligned(16)));
  static float v[PAGES][PAGE_SIZE][DIM] __attribute__((aligned(16)));
  static float out[BATCH][DIM] __attribute__((aligned(16)));
  for (int page = 0; page < PAGES; ++page) {
    for (int token = 0; token < PAGE_SIZE; ++token) v[page][token][0] = (float)(10 * page + token);
  }

  int32_t page_table[BATCH][PAGES_PER_ROW] = {{3, 2}, {1, -1}};
  int32_t lengths[BATCH] = {3, 2};
  const float expected[BATCH] = {(30 + 31 + 20) / 3.0F, (10 + 11) / 2.0F};

  pagewarp_attention_args args = pagewarp_attention_defaults();
  args.q = view(&q[0][0], BATCH, 1);
  args.k = view(&k[0][0][0], PAGES, PAGE_SIZE);
  args.v = view(&v[0][0][0], PAGES, PAGE_SIZE);
  args.out = view(&out[0][0], BATCH, 1);
  args.page_table = (pagewarp_tensor){.data = page_table,
                                      .dtype = PAGEWARP_INT32,
                                      .device = PAGEWARP_CPU,
                                      .rank = 2,
                                      .shape = {BATCH, PAGES_PER_ROW},
                                      .strides = {PAGES_PER_ROW, 1}};
  args.seqused_k = (pagewarp_tensor){.data = lengths,
                                     .dtype = PAGEWARP_INT32,
                                     .device = PAGEWARP_CPU,
                                     .rank = 1,
                                     .shape = {BATCH},
                                     .strides = {1}};

  if (pagewarp_attention(&args, NULL, 0, NULL) != PAGEWARP_OK) {
    fprintf(stderr, "%s\n", pagewarp_last_error());
    return 1;
  }

  printf("pagewarp %s\n", pagewarp_version());
  int wrong = 0;
  for (int i = 0; i < BATCH; ++i) {
    printf("sequence %d: %g, expected %g\n", i, out[i][0], expected[i]);
    wrong |= out[i][0] != expected[i];
  }
  return wrong;
}
