// Hopper's ways out of the registers: stmatrix into a panel, and TMA from there to global memory.
#pragma once
#include "hopper.cuh"

// The inverse of loadMatrices.
DEVICE void storeMatrices(u32 address, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(m.x), "r"(m.y),
               "r"(m.z), "r"(m.w)
               : "memory");
}

// Has TMA copy a panel to a box of a matrix, or add it. What lies outside the matrix is dropped.
template <bool kAdd>
DEVICE void tmaStore(const TensorMap& map, int column, int row, u32 from) {
  if (kAdd) {
    asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
                 "r"(column), "r"(row), "r"(from)
                 : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map), "r"(column),
                 "r"(row), "r"(from)
                 : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until TMA has read the panels of all but this thread's last kPending stores.
template <int kPending>
DEVICE void awaitStoresRead() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Waits until all of this thread's stores are written.
DEVICE void awaitStores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
