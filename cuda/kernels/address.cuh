#pragma once
#include "base.cuh"

// Returns an address whose making the compiler has forgotten. Loads at constant distances from it then share its
// register. Otherwise each may get an address of its own, for several instructions.
template <class T>
DEVICE T* asBase(T* p) {
  asm("" : "+l"(p));
  return p;
}
