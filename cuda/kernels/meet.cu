// ops.Signal, ops.Await, or one and then the other. One block runs it, with a thread for each rank.
//
// It never lets the next kernel start early: that would hold multiprocessors which a peer on the same card needs.
//
// Constants: kRanks; kSignal; kAwait; kOneCount, if all ranks are told the same count.
#include "base.cuh"

enum { kTimedOut = 1, kAborted };

// In host memory, so that the host reads and writes it without waiting for the queue.
struct Mailbox {
  int abort;
  int cause, peer, phase; // of the first failed wait
};

// In device memory, where it is cheap to check.
struct Health {
  int abort, failed;
};

struct Signal {
  u32* round;
  const u32* counts;
};

struct Await {
  const u32* round;
  const u64* flags;
  u32* counts;
  u64 nanoseconds;
  int phase;
};

DEVICE u64 now() {
  u64 t;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
  return t;
}

// Returns 0 once the flag shows the round, or why it gave up.
DEVICE int poll(const u64* address, u32 round, u64 nanoseconds, const volatile Mailbox* mailbox, u64& flag) {
  constexpr u64 kPatience = 200'000; // reading the mailbox crosses PCIe, so a short wait does not
  for (const u64 start = now();;) {
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(flag) : "l"(address) : "memory");
    if (flag >> 32 == round) return 0;
    const u64 waited = now() - start;
    if (waited > kPatience && mailbox->abort) return kAborted;
    if (waited > nanoseconds) return kTimedOut;
  }
}

KERNEL void meet(Signal signal, const __grid_constant__ Array<u64*, kRanks> flags, Await await, Health* health,
                 volatile Mailbox* mailbox) {
  __shared__ int firstMissing;
  const int rank = threadIdx.x;
  if (rank == 0) firstMissing = kRanks;
  awaitPrevious();
  const Health before = *health;
  const u32 round = kSignal ? *signal.round + 1 : *await.round;
  const u32 count = kSignal ? signal.counts[kOneCount ? 0 : rank] : 0;
  __syncthreads();

  if (kSignal && !before.failed) {
    if (rank == 0) *signal.round = round;
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(flags.at[rank]), "l"(u64(round) << 32 | count) : "memory");
  }
  if (!kAwait) return;

  u64 flag = 0;
  int cause = kAborted;
  if (!before.failed && !before.abort) cause = poll(await.flags + rank, round, await.nanoseconds, mailbox, flag);
  if (cause) atomicMin(&firstMissing, rank);
  __syncthreads();
  await.counts[rank] = firstMissing < kRanks ? 0 : u32(flag);
  if (rank == firstMissing && !before.failed) {
    health->failed = 1;
    mailbox->peer = rank;
    mailbox->phase = await.phase;
    __threadfence_system();
    mailbox->cause = cause;
  }
}
