// SPDX-License-Identifier: MIT OR GPL-2.0
/* The programs as they would be without capture, for the benchmark of what it costs while nobody listens. */
#define IS_TAPPED 0
#include "xskfw.bpf.c"
