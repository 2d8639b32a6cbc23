// The wires' kernels as functions of the host. Each takes its grid, its threads, and the addresses of its arguments.
#include <cstring>
#include <utility>

#include "slabs.cu"

// The first handle is the address of each rank's memory.
struct Network {
  char* memory;
  char* const* peers;

  Network(char* memory, const u64* handles) : memory(memory), peers(reinterpret_cast<char* const*>(handles[0])) {}
  void put(int peer, u64 to, u64 from, int bytes) {
    if (laneId() == 31) memcpy(peers[peer] + to, memory + from, bytes);
  }
  void fence() {}
  void signal(int peer, u64 at, u64 flag, u64 previous) {
    __atomic_fetch_add(reinterpret_cast<u64*>(peers[peer] + at), flag - previous, __ATOMIC_RELEASE);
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
      for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) run(kernel, args, std::index_sequence_for<Args...>{});
    }
  }
}

extern "C" void emulate(const char* name, int x, int y, int threads, void** args) {
  if (!strcmp(name, "pack")) launch(pack, x, y, threads, args);
  else if (!strcmp(name, "unpack")) launch(unpack, x, y, threads, args);
  else if (!strcmp(name, "publish")) launch(publish, x, y, threads, args);
  else if (!strcmp(name, "post")) launch(post, x, y, threads, args);
  else if (!strcmp(name, "tell")) launch(tell, x, y, threads, args);
  else abort();
}
