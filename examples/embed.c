/* Runs a text encoder from C, with no Python, torch or TVM.
 *
 *   R=python/torch_relax_div/runtime/c; cc -O2 -I$R examples/embed.c $R/[a-z]*.c -o embed
 *   ./embed encoder.trd 101 7592 2088 102
 *
 * The model takes token numbers and a mask, as that of sentence_embeddings.py does.
 */
#include <stdio.h>
#include <stdlib.h>

#include "trd.h"

static int fail(void) {
  fprintf(stderr, "%s\n", trd_error());
  return 1;
}

int main(int argc, char** argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: %s MODEL TOKEN...\n", argv[0]);
    return 2;
  }
  trd_model* model = trd_open(argv[1]);
  const trd_entry* forward = model ? trd_entry_named(model, "forward") : NULL;
  if (!forward) return fail();

  int length = argc - 2;
  int64_t tokens[length], mask[length], shape[] = {1, length};
  for (int n = 0; n < length; n++) {
    tokens[n] = atoll(argv[2 + n]);
    mask[n] = 1;
  }
  trd_tensor inputs[] = {
      {.data = tokens, .device = {TRD_CPU}, .ndim = 2, .dtype = {TRD_INT, 64, 1}, .shape = shape},
      {.data = mask, .device = {TRD_CPU}, .ndim = 2, .dtype = {TRD_INT, 64, 1}, .shape = shape},
  };
  trd_result* output;
  if (trd_call(model, forward, inputs, 2, &output, 1)) return fail();

  const trd_tensor* embedding = &output->dl_tensor;
  for (int n = 0; n < embedding->shape[embedding->ndim - 1]; n++)
    printf("%.9g\n", ((const float*)embedding->data)[n]);
  output->deleter(output);
  trd_close(model);
  return 0;
}
