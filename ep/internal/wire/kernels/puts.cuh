// The wire of puts: put_rows sends the segments, put_flags the manifests and flags, and verify_rows checks what has
// come. Whoever includes this has defined a library's calls. Offsets are into the symmetric memory:
//
//   struct Network {
//     Network(char* memory, const u64* handles);
//     int queues();                                  // to a peer, on one port
//     void put(Route, u64 to, u64 from, int bytes);  // by a warp
//     void fence();                                  // by one thread, between all puts and all signals
//     // A thread calls these, and they follow the queue's puts. The first is needed only with several queues.
//     void add(Route, u64 offset, u64 value);
//     void putAndSignal(Route, u64 to, u64 from, int bytes, Flag flag);
//   };
//
// On a healthy network the flag must show only after all puts to that peer. On a faulty one it may show without them.
//
// A message may take several queues, which keep no order among themselves. So each adds a share to the flag, and the
// first adds the rest. A share is 2 in the round's half of the flag, so no sum but that of all shows the next round:
//
//   without the first queue   last round + 2 * (queues that have come)
//   with it                   next round - 2 * (queues that have not)
//
// A NIC's additions are atomic only among themselves, so a flag and its rows always take the same port.
#pragma once
#include "manifest.cuh"

struct Puts {
  char* memory;
  u64 handles[2];
  u64 nanoseconds;
  u64 manifest;  // where this rank's goes, in each peer's memory
  u64 posted;    // the offset of Posted
  int rows, rowBytes, phase;
  int firstPort;  // of the batch's first message; the others take the next in turn
};

// What put_rows leaves for put_flags. The manifest's entries follow.
struct Box {
  Flag flag;
  u64 manifestOffset, drain;  // the latter is the one that will send its flag
  Route route;                // the queue is the number of those taken
  u32 listed, unused[2];      // the entries that put_rows has made in this round
  Manifest manifest;
};
constexpr int kBoxHeader = sizeof(Box) - sizeof(Manifest);

// The boxes whose rows have been posted, and whose flags have not. Their offsets follow.
struct Posted {
  u64 drains;
  u32 count, unused;

  DEVICE u64& box(int i) { return reinterpret_cast<u64*>(this + 1)[i]; }
};

template <class T>
DEVICE T& placed(const Puts& puts, u64 offset) {
  return *reinterpret_cast<T*>(puts.memory + offset);
}

constexpr u64 kShare = 2ull << 32;
// Neighbouring parts go in one put up to this size, and a message takes another queue for each such size.
constexpr int kRunBytes = 128 << 10;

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
  constexpr u64 kMoment = 1'000'000;        // the host hears of a longer wait; writing to the mailbox crosses PCIe
  constexpr u64 kPatience = 1'000'000'000;  // a trap costs the process its GPU, so a slow put is given time to end
  u64 told = 0;
  for (const u64 start = nanosecondsNow(); laneId() == 0 && *const_cast<volatile int*>(&working); __nanosleep(100)) {
    const u64 waited = nanosecondsNow() - start;
    if (waited > told + kMoment) health.mailbox->waiting = told = waited;
    if (waited < kPatience) continue;
    const bool aborted = health.mailbox->abort;
    if (!aborted && !health.state->failed && waited < puts.nanoseconds) continue;
    health.fail(aborted ? kAborted : kTimedOut, peer, puts.phase);
    __threadfence_system();
    __nanosleep(1'000'000);  // another block may be the one that reports
    __trap();
  }
  if (told) health.mailbox->waiting = 0;
}

DEVICE bool adjoin(Part a, Part b) {
  return a.bytes && b.bytes && a.from + a.bytes == b.from && a.to + a.bytes == b.to;
}

// A row of blocks sends each message. A warp lists a part in the manifest. First, if the part begins a run of
// neighbours, it puts them all.
KERNEL void __launch_bounds__(32 * (kBlockWarps + 1))
    put_rows(const __grid_constant__ Puts puts, const Message* messages, Health health) {
  const Message& message = messages[blockIdx.y];
  guarded(puts, message.peer, health, [&] {
    Network network(puts.memory, puts.handles);
    // A rank that has failed waits for nobody, so its peer may still be verifying the last round's rows.
    const u64 flag = *message.flag;
    const int rows = flag < kPoison ? message.rows(puts.rows) : 0;
    const int queues = min(u64(network.queues()), 1 + u64(rows) * puts.rowBytes / kRunBytes);
    const int port = puts.firstPort + blockIdx.y;
    Box& box = placed<Box>(puts, message.box);
    if (blockIdx.x == 0 && threadIdx.x == 0) {
      Posted& posted = placed<Posted>(puts, puts.posted);
      box.flag = {message.flagOffset, flag, box.flag.value};
      box.manifestOffset = puts.manifest, box.drain = posted.drains + 1, box.route = {message.peer, port, queues};
      posted.box(atomicAdd(&posted.count, 1u)) = message.box;
    }
    forEachPart(message, rows, [&](const Segment& segment, int i, Part part) {
      const int longest = max(kRunBytes / (segment.width * segment.rowsInPart()), 1);
      if (i % longest == 0 || !adjoin(segment.part(i - 1, rows), part)) {
        Part run = part;
        for (int next = i + 1; next % longest && next < segment.parts(rows); next++) {
          const Part neighbour = segment.part(next, rows);
          if (!adjoin(run, neighbour)) break;
          run.bytes += neighbour.bytes;
        }
        network.put({message.peer, port, i / longest % queues}, run.to, run.from - puts.memory, run.bytes);
      }
      const Manifest::Entry entry = describeByWarp(part.from, part.bytes, part.to, flag >> 32);
      if (laneId() == kLastLane) box.manifest.entry(atomicAdd(&box.listed, 1u)) = entry;
    });
  });
}

// Sends the flags of all posted boxes, unless a box is named that is not among them. One block runs it, and one warp of
// that works: a thread for each box.
KERNEL void __launch_bounds__(32 * (kBlockWarps + 1))
    put_flags(const __grid_constant__ Puts puts, u64 wanted, Pulse pulse, Health health) {
  Posted& posted = placed<Posted>(puts, puts.posted);
  const int count = posted.count;
  if (count == 0 || (wanted && placed<Box>(puts, wanted).drain <= posted.drains)) return;
  guarded(puts, placed<Box>(puts, posted.box(0)).route.peer, health, [&] {
    if (threadIdx.x >= 32) return;
    Network network(puts.memory, puts.handles);
    if (threadIdx.x == 0) {
      pulse.beat(2);
      network.fence();
    }
    __syncwarp();
    for (int i = threadIdx.x; i < count; i += 32) {
      Box& box = placed<Box>(puts, posted.box(i));
      // With poison goes the last manifest again, which changes nothing at the peer.
      if (box.flag.value < kPoison) box.manifest.round = box.flag.value >> 32, box.manifest.entries = box.listed;
      box.listed = 0;
      __threadfence_system();
      Flag flag = box.flag;
      Route route = box.route;
      for (; --route.queue > 0; flag.previous += kShare) network.add(route, flag.offset, kShare);
      const int bytes = sizeof(Manifest) + box.manifest.entries * sizeof(Manifest::Entry);
      network.putAndSignal(route, box.manifestOffset, posted.box(i) + kBoxHeader, bytes, flag);
    }
    if (threadIdx.x == kLastLane) posted.count = 0, posted.drains++;
  });
}
