// Activation functions.
#pragma once
#include "base.cuh"

DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// Returns x * sigmoid(gate), so gateBy(x, x) is SiLU. Its exponential and division are the fast, approximate ones, and
// do not give the bits of the function above.
DEVICE float gateBy(float x, float gate) { return __fdividef(x, 1 + exp2Fast(-kLog2E * gate)); }

// Returns log(1 + exp(x)), in a form that cannot overflow.
DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }
