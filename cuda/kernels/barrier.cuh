// The barrier between ranks, in its two halves: a signal (ops.Signal), a wait (ops.Await), or one and then the other.
// A block runs it, with a thread for each flag.
//
// A signal stores a flag in each peer's memory, with release ordering, after the kernels that wrote its rows. A wait
// spins on this rank's flags, with acquire ordering, until all show this round.
//
//   flag     bits 63-32: the round    31-0: the number of rows sent
//   poison   bits 63-16: all set      15-0: the rank that has failed
//
// A deadline, a poisoned flag or the host's abort ends the wait and fails this rank. All counts are then zero, so that
// nothing reads rows that have not arrived.
//
// It may run within a neighbouring kernel. Its ordering then rests on the causality order of the PTX memory model,
// which is transitive over barriers of a block, and over releases and acquires of any scope that holds both ends:
//
//   a row's store -> bar.sync -> atom.acq_rel.gpu, in each block of the send
//     -> atom.acq_rel.gpu -> bar.sync -> st.release.sys, in the last
//     -> ld.acquire.sys -> bar.sync -> the row's load, at the peer
//
// A send of one block needs no atomics. That load must not be ld.global.nc, which is outside the model.
//
// Shape: kSignals and kAwaits, the numbers of flags, both 0 for no barrier; kCounts, of the signal.
#pragma once
#include "health.cuh"

constexpr u64 kPoison = ~0xffffull;

struct Signal {
  u32 *round, *readers;  // the latter is zero between kernels
  const u32* counts;
  u64 poison;
};

struct Await {
  const u32* round;
  const u64* flags;
  u32* counts;
  u64 *waited, *idle;
  const volatile u64* watch;
  u64 nanoseconds;
  int phase, watched;
};

DEVICE u64 now() {
  u64 t;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
  return t;
}

template <class Shape, bool = (Shape::kSignals + Shape::kAwaits > 0)>
struct Barrier {
  int unused;

  DEVICE void runFirst() const {}
  DEVICE void runLast(u32*) const {}
};

template <class Shape>
struct Barrier<Shape, true> {
  static constexpr int kSignals = Shape::kSignals, kCounts = Shape::kCounts, kAwaits = Shape::kAwaits;

  Health health;
  Signal signal;
  Await await;
  Array<u64*, (kSignals > 0 ? kSignals : 1)> flags;
  Array<int, (kAwaits > 0 ? kAwaits : 1)> peers;

  // Returns what a flag has brought, after runFirst.
  static DEVICE u32& count(int i) {
    __shared__ u32 counts[kAwaits > 0 ? kAwaits : 1];
    return counts[i];
  }

  // Runs it at the start of a kernel, before its pdlWait. So the next kernel does not start, and holds no
  // multiprocessor, until the wait has ended. Of several blocks the first signals and reports, and all wait.
  // Any may fail the rank.
  DEVICE void runFirst() const {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    run(blockIdx.x + blockIdx.y == 0, gridDim.x * gridDim.y);
    __syncthreads();
  }

  // Runs it in the block that is the last to call this. `finished` counts the blocks, and is zero between kernels.
  DEVICE void runLast(u32* finished) const {
    __shared__ bool last;
    __syncthreads();
    if (gridDim.x == 1) return run();
    if (threadIdx.x == 0) {
      u32 before;
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(before)
                   : "l"(finished), "r"(gridDim.x - 1)
                   : "memory");
      last = before == gridDim.x - 1;
    }
    __syncthreads();
    if (last) run();
  }

  DEVICE void run(bool leads = true, u32 blocks = 1) const {
    constexpr int kFine = 0x7fffffff;
    __shared__ int worst;  // cause << 16 | rank, so that the least has the lowest cause
    __shared__ u64 longest;
    const int i = threadIdx.x;
    if (i == 0) worst = kFine, longest = 0;
    const Health::State before = *health.state;
    const u32 round = kSignals ? *signal.round + 1 : *await.round;
    const u32 rows = i < kSignals ? signal.counts[i % kCounts] : 0;
    __syncthreads();

    if (i < kSignals && leads) {
      if (i == 0 && blocks == 1) *signal.round = round;
      const u64 flag = before.failed ? signal.poison : u64(round) << 32 | rows;
      asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(flags.at[i]), "l"(flag) : "memory");
    }
    if (kAwaits == 0) return;
    __syncthreads();  // no thread spins while another of its warp has yet to signal

    constexpr u64 kPatience = 200'000;  // between looks at more than the flags; reading the mailbox crosses PCIe
    const auto blame = [&](Cause cause, int rank) { atomicMin(&worst, cause << 16 | rank); };
    if (i == 0 && (before.failed || before.abort)) blame(kAborted, peers.at[0]);
    u64 flag = 0, waited = 0, nextLook = kPatience;
    for (const u64 start = now(); i < kAwaits && *const_cast<volatile int*>(&worst) == kFine; waited = now() - start) {
      asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(flag) : "l"(await.flags + i) : "memory");
      if (flag >= kPoison) blame(kPeerFailed, peers.at[i]);
      else if (flag >> 32 == round) break;
      if (waited > await.nanoseconds) blame(kTimedOut, peers.at[i]);
      if (waited < nextLook) continue;
      nextLook = waited + kPatience;
      health.mailbox->waiting = waited;
      if (health.mailbox->abort) blame(kAborted, peers.at[i]);
      for (int j = 0; j < await.watched; j++) {
        const u64 other = await.watch[j];
        if (other >= kPoison) blame(kPeerFailed, other - kPoison);
      }
    }
    if (nextLook > kPatience) health.mailbox->waiting = 0;  // a thread that still waits sets it again
    if (await.idle && waited) atomicMax(&longest, waited);
    __syncthreads();

    // The round moves on only once every block has read it.
    if (kSignals && i == 0 && blocks > 1 && atomicInc(signal.readers, blocks - 1) == blocks - 1) *signal.round = round;
    if (i >= kAwaits) return;
    count(i) = worst == kFine ? u32(flag) : 0;
    if (worst != kFine && i == 0) health.fail(worst >> 16, worst & 0xffff, await.phase);
    if (!leads) return;
    await.counts[i] = count(i);
    if (await.waited) atomicAdd(await.waited + peers.at[i], waited);
    if (await.idle && i == 0) atomicAdd(await.idle, longest);
  }
};
