// Mail by puts: post sends the pieces, and tell the flags. Whoever includes this has defined
//
//   struct Network {
//     Network(char* memory, const u64* handles);
//     void put(int peer, u64 to, u64 from, int bytes);       // by a warp; offsets are into the symmetric memory
//     void fence();                                          // by one thread, between all puts and all signals
//     void signal(int peer, u64 at, u64 flag, u64 previous); // by a thread; shows only after the puts to that peer
//   };
#pragma once
#include "mail.cuh"

struct Puts {
  char* memory;
  u64 handles[2];
  u64 nanoseconds;
  int parcels, rows, phase, unused;
};

DEVICE u64 nanosecondsNow() {
  u64 t;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
  return t;
}

// After a failed completion, a library waits for room in its queue for ever, and only a trap ends that. So a block has
// one more warp than those that work, the sentinel.
template <class Work>
DEVICE void guarded(const Puts& puts, int peer, Health health, Work work) {
  __shared__ int working;
  if (threadIdx.x == 0) working = kBlockWarps;
  __syncthreads();
  if (threadIdx.x < 32 * kBlockWarps) {
    work();
    __syncwarp();
    if (laneId() == 0) atomicSub(&working, 1);
    return;
  }
  constexpr u64 kPatience = 1'000'000'000;  // a trap costs the process its GPU, so a slow put is given time to end
  for (const u64 start = nanosecondsNow(); laneId() == 0 && *const_cast<volatile int*>(&working); __nanosleep(100)) {
    const u64 waited = nanosecondsNow() - start;
    if (waited < kPatience) continue;
    const bool aborted = health.mailbox->abort;
    if (!aborted && !health.state->failed && waited < puts.nanoseconds) continue;
    health.fail(aborted ? kAborted : kTimedOut, peer, puts.phase);
    __threadfence_system();
    __nanosleep(1'000'000);  // another block may be the one that reports
    __trap();
  }
}

KERNEL void __launch_bounds__(32 * (kBlockWarps + 1))
    post(const __grid_constant__ Puts puts, const Parcel* parcels, Health health) {
  const Parcel& parcel = parcels[blockIdx.y];
  guarded(puts, parcel.peer, health, [&] {
    Network network(puts.memory, puts.handles);
    const int count = min(*parcel.count, puts.rows);
    for (int i = 0; i < parcel.pieces; i++) {
      const Piece piece = parcel.piece[i];
      // Narrow rows go many to a put, picked or not.
      const int run = piece.pick <= kChosenRows && piece.width <= 512 ? 4096 / piece.width : 1;
      for (int slot = firstSlot() * run; slot < count * piece.slots(); slot += slotStride() * run) {
        const auto at = piece.source(slot, run > 1 ? 1 : piece.picked(slot / piece.slots()));
        if (at < 0) continue;
        const int bytes = min(run, count * piece.slots() - slot) * piece.width;
        const u64 from = parcel.box + piece.packed + u64(slot) * piece.width;
        copyByWarp(puts.memory + from, piece.data + at, bytes);
        __threadfence_system();
        __syncwarp();
        network.put(parcel.peer, piece.offset + at, from, bytes);
      }
    }
  });
}

// One block runs it.
KERNEL void __launch_bounds__(32 * (kBlockWarps + 1))
    tell(const __grid_constant__ Puts puts, const Parcel* parcels, Pulse pulse, Health health) {
  guarded(puts, parcels[0].peer, health, [&] {
    if (threadIdx.x >= 32) return;
    Network network(puts.memory, puts.handles);
    if (threadIdx.x == 0) {
      pulse.beat(2);
      network.fence();
    }
    __syncwarp();
    for (int i = threadIdx.x; i < puts.parcels; i += 32) {
      const Parcel& parcel = parcels[i];
      u64& previous = *reinterpret_cast<u64*>(puts.memory + parcel.box);
      network.signal(parcel.peer, parcel.flagOffset, *parcel.flag, previous);
      previous = *parcel.flag;
    }
  });
}
