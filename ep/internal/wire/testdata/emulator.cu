// The wires' kernels as functions of the host. Each takes its grid, its threads, and the addresses of its arguments.
#include <cstring>
#include <utility>

#include "slabs.cu"

// A rank's NIC. It counts its puts.
//
// If it fences, it is as under NVSHMEM: the library picks one of two queues for a put, and a fence says nothing of
// failures. Queue 1 may lose its puts, or their last words, while queue 0 still delivers the others and the flags.
// Otherwise it is as under GIN: the kernel picks one of three queues, and a dead queue 1 delivers neither puts nor
// signals. It may lose puts too.
struct Nic {
  enum Loss { kNothing, kWholePuts, kLastWords, kManifests, kDeadQueue };
  int loss, fences, puts, queuesUsed;
  int portsUsed;  // bit 2 * peer + port, of two ports
};

// The handles are the address of each rank's memory, and this rank's Nic.
struct Network {
  char* memory;
  char* const* peers;
  Nic& nic;

  Network(char* memory, const u64* handles)
      : memory(memory), peers(reinterpret_cast<char* const*>(handles[0])), nic(*reinterpret_cast<Nic*>(handles[1])) {}
  int queues() const { return nic.fences ? 1 : 3; }
  bool dead(Route route) const { return nic.loss == Nic::kDeadQueue && route.queue == 1; }
  void put(Route route, u64 to, u64 from, int bytes) {
    if (laneId() != 31 || dead(route)) return;
    nic.queuesUsed |= 1 << route.queue;
    nic.portsUsed |= 1 << (2 * route.peer + route.port % 2) % 32;
    if (nic.puts++ % 2 == 1 && (nic.loss == Nic::kWholePuts || nic.loss == Nic::kLastWords)) {
      bytes = nic.loss == Nic::kLastWords ? bytes - 4 : 0;
    }
    memcpy(peers[route.peer] + to, memory + from, bytes);
  }
  void fence() {}
  void add(Route route, u64 offset, u64 value) {
    if (!dead(route)) __atomic_fetch_add(reinterpret_cast<u64*>(peers[route.peer] + offset), value, __ATOMIC_RELEASE);
  }
  void putAndSignal(Route route, u64 to, u64 from, int bytes, Flag flag) {
    if (nic.loss != Nic::kManifests) memcpy(peers[route.peer] + to, memory + from, bytes);
    add(route, flag.offset, flag.value - flag.previous);
  }
};

#include "puts.cuh"

template <class... Args, size_t... i>
void run(void (*kernel)(Args...), void** args, std::index_sequence<i...>) {
  kernel(*static_cast<Args*>(args[i])...);
}

template <class... Args>
void launch(void (*kernel)(Args...), int x, int y, int threads, void** args) {
  gridDim = {x, y}, blockDim = {threads, 1};
  for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++) {
    for (blockIdx.x = 0; blockIdx.x < x; blockIdx.x++) {
      for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
        shuffled[laneId()].clear();
        run(kernel, args, std::index_sequence_for<Args...>{});
      }
    }
  }
}

extern "C" void emulate(const char* name, int x, int y, int threads, void** args) {
  if (!strcmp(name, "pack")) launch(pack, x, y, threads, args);
  else if (!strcmp(name, "seal")) launch(seal, x, y, threads, args);
  else if (!strcmp(name, "announce")) launch(announce, x, y, threads, args);
  else if (!strcmp(name, "unpack")) launch(unpack, x, y, threads, args);
  else if (!strcmp(name, "publish")) launch(publish, x, y, threads, args);
  else if (!strcmp(name, "put_rows")) launch(put_rows, x, y, threads, args);
  else if (!strcmp(name, "put_flags")) launch(put_flags, x, y, threads, args);
  else if (!strcmp(name, "verify_rows")) launch(verify_rows, x, y, threads, args);
  else abort();
}
