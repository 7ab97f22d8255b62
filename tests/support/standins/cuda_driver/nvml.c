/* TensorFlow needs an NVML that starts, and does without its answers. gpuworkers reads ../nvml/pynvml.py. */
#include <stdio.h>

int nvmlInit_v2(void) { return 0; }
const char *nvmlErrorString(int code) { return "Not Supported"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return snprintf(out, size, "580.0.0") < 0; }
