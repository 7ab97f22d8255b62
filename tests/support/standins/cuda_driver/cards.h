/* The cards that this process sees, from the folder that tests/support/cards.py writes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_CARDS = 16, OUT_OF_MEMORY = 2, NOT_INITIALISED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101 };

typedef struct {
  char uuid[64];
  int index, capability;
  size_t total, foreign;
} Card;

/* Both are libcuda's, so that the runtime and the driver agree. */
int standin_count(void);
Card standin_card(int device);

static void *handle(void) { return calloc(1, 64); }

/* By the numbers of CUdevice_attribute, which cudaDeviceAttr shares. */
static int attribute(int which, int device) {
  switch (which) {
    case 1: case 2: case 3: return 1024;   /* threads a block */
    case 4: return 64;
    case 5: return 2147483647;             /* grid */
    case 6: case 7: return 65535;
    case 8: return 49152;                  /* shared memory a block */
    case 10: return 32;                    /* warp */
    case 12: case 82: return 65536;        /* registers */
    case 13: return 1500000;               /* clock */
    case 16: return 40;                    /* multiprocessors */
    case 36: return 5000000;               /* memory clock */
    case 37: return 256;                   /* bus width */
    case 38: return 4 << 20;               /* L2 */
    case 39: return 1536;                  /* threads a multiprocessor */
    case 41: case 102: case 103: return 1; /* unified addressing, virtual memory */
    case 75: return standin_card(device).capability / 10;
    case 76: return standin_card(device).capability % 10;
    case 81: return 102400;                /* shared memory a multiprocessor */
    case 97: return 101376;                /* shared memory that a block may opt in to */
    case 106: return 16;                   /* blocks a multiprocessor */
    default: return 0;
  }
}
