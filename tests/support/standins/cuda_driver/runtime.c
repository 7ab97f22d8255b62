/* Stands in for the CUDA runtime and its libraries, as far as TensorFlow needs answers from them. */
#include "cards.h"

static __thread int current;

int cudaGetDeviceCount(int *out) { return (*out = standin_count()) ? 0 : NO_DEVICE; }
int cudaGetDevice(int *out) { *out = current; return 0; }
int cudaSetDevice(int device) { current = device; return 0; }
int cudaRuntimeGetVersion(int *out) { *out = 12090; return 0; }
int cudaDriverGetVersion(int *out) { *out = 12090; return 0; }
int cudaDeviceGetAttribute(int *out, int which, int device) { *out = attribute(which, device); return 0; }

/* By offset in CUDA 12's cudaDeviceProp. */
int cudaGetDeviceProperties_v2(char *out, int device) {
  int *word = memset(out, 0, 1032);
  *(size_t *)(out + 288) = standin_card(device).total, *(size_t *)(out + 296) = attribute(8, device);
  word[76] = attribute(12, device), word[77] = attribute(10, device);
  for (int i = 0; i < 7; i++) word[80 + i] = attribute(1 + i, device);
  word[90] = attribute(75, device), word[91] = attribute(76, device);
  word[97] = attribute(16, device), word[156] = attribute(39, device);
  return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out) { *out = 1; return 0; }
int cudaFuncGetAttributes(char *out) { memset(out, 0, 56); *(int *)(out + 24) = 1024; return 0; }
int cudaGetFuncBySymbol(void **out) { *out = handle(); return 0; }
int cudaMemcpyAsync(void *to, void *from, size_t bytes) { memmove(to, from, bytes); return 0; }
const char *cudaGetErrorString(int code) { return "error"; }
void *__cudaRegisterFatBinary(void *image) { return handle(); }
long cudnnGetVersion(void) { return 92900; }
int cudnnGetProperty(int which, int *out) { *out = which == 0 ? 9 : which == 1 ? 29 : 0; return 0; }
int cudnnCreate(void **out) { *out = handle(); return 0; }
int cublasCreate_v2(void **out) { *out = handle(); return 0; }
int cublasLtCreate(void **out) { *out = handle(); return 0; }
