// SPDX-License-Identifier: MIT OR GPL-2.0
#include "tc.h"
#include "xdp.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";
