// A plugin for NCCL 2.30.7 that stands in for an RDMA NIC, so that GIN's proxy mode runs between the processes of one
// host. A put is copied to the host, written to a Unix socket, and copied to the device by a thread of the peer's.
// On a shared card a wait for a copy can take a time slice, so puts are held back until a signal follows them.
//
// While the path in $LOOPBACK_FAIL exists, puts are dropped and their completions fail. While $LOOPBACK_LOSE is set,
// every second put of 512 bytes or more, from the first on, is dropped without a word, as by one failed queue pair
// of two.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { kSuccess, kCudaError, kSystemError, kInternalError, kRemoteError = 6 };
enum { kHostMemory = 1, kDeviceMemory = 2, kProxyDevice = 2, kSignalIncrement = 1 };
enum { kMostRanks = 16, kMostRegions = 256, kMostHeld = 256, kChunk = 1 << 20, kRoom = 2 * kChunk };

#define REQUIRE(condition, status)                                                      \
  if (!(condition)) {                                                                   \
    fprintf(stderr, "loopback.c:%d: not %s (errno %d)\n", __LINE__, #condition, errno); \
    return status;                                                                      \
  }
#define CUDA(name, ...)                                                                        \
  {                                                                                            \
    const int result = ((int (*)(void*, ...))dlsym(driver, #name))(__VA_ARGS__);               \
    if (result) return fprintf(stderr, "loopback.c: " #name " gave %d\n", result), kCudaError; \
  }

static void *driver, *context;

// All ranks register their regions in the same order, so an index names one on every rank.
struct region {
  char* base;
  size_t size;
  int type;
  uint64_t index;
};

struct message {
  uint64_t region, offset, size;
  uint64_t signals, signalRegion, signalOffset, addend;
};

// A stream of its own lets a copy pass the kernel that waits for it. The used part of its memory may still be in
// flight.
struct copier {
  void* stream;
  char* pinned;
  size_t used;
};

struct held {
  struct message message;
  int peer;
  char* data;
};

struct group {
  int ranks, out[kMostRanks];
  struct pollfd in[kMostRanks];
  struct region regions[kMostRegions];
  uint64_t registered;
  struct copier sending, receiving;
  struct held held[kMostHeld];
  int holding;
  pthread_t receiver;
  volatile bool broken;
};

static int openCopier(struct copier* c) {
  const unsigned nonBlocking = 1;
  CUDA(cuStreamCreate, &c->stream, nonBlocking);
  CUDA(cuMemHostAlloc, &c->pinned, (size_t)kRoom, 0u);
  return kSuccess;
}

static bool fits(const struct copier* c, size_t size) { return c->used + size <= kRoom; }

static char* take(struct copier* c, size_t size) {
  char* room = c->pinned + c->used;
  return c->used += (size + 15) / 16 * 16, room;
}

static int copy(struct copier* c, char* room, const struct region* r, uint64_t offset, size_t size, bool toRegion) {
  REQUIRE(r->base && offset + size <= r->size, kInternalError);
  char *to = toRegion ? r->base + offset : room, *from = toRegion ? room : r->base + offset;
  if (r->type == kHostMemory) return memcpy(to, from, size), kSuccess;
  CUDA(cuCtxSetCurrent, context);
  CUDA(cuMemcpyAsync, to, from, size, c->stream);
  return kSuccess;
}

static int drain(struct copier* c) {
  CUDA(cuCtxSetCurrent, context);
  CUDA(cuStreamSynchronize, c->stream);
  return c->used = 0, kSuccess;
}

static bool transfer(int socket, void* data, size_t size, bool out) {
  for (char* at = data; size > 0;) {
    const ssize_t n = out ? send(socket, at, size, MSG_NOSIGNAL) : recv(socket, at, size, 0);
    if (n > 0) at += n, size -= n;
    else if (n == 0 || errno != EINTR) return false;
  }
  return true;
}

static int deliver(struct group* g, int socket, const struct message* m) {
  struct copier* c = &g->receiving;
  if (!fits(c, m->size + 32)) REQUIRE(!drain(c), kCudaError);
  char* data = take(c, m->size);
  REQUIRE(transfer(socket, data, m->size, false), kRemoteError);
  if (m->size) REQUIRE(!copy(c, data, &g->regions[m->region], m->offset, m->size, true), kCudaError);
  if (!m->signals) return kSuccess;
  const struct region* signal = &g->regions[m->signalRegion];
  char* before = take(c, 8);
  REQUIRE(!copy(c, before, signal, m->signalOffset, 8, false) && !drain(c), kCudaError);
  char* after = take(c, 8);
  *(uint64_t*)after = *(uint64_t*)before + m->addend;
  return copy(c, after, signal, m->signalOffset, 8, true);
}

// Sends all that has been held back.
static bool release(struct group* g) {
  bool sent = !drain(&g->sending);
  for (struct held* h = g->held; h < g->held + g->holding && sent; h++) {
    const int socket = g->out[h->peer];
    sent = transfer(socket, &h->message, sizeof h->message, true) && transfer(socket, h->data, h->message.size, true);
  }
  return g->holding = 0, sent;
}

// A peer that is gone is silent, as on a real fabric.
static void* receive(void* group) {
  struct group* g = group;
  for (int open = g->ranks; open > 0;) {
    if (poll(g->in, g->ranks, -1) < 0) continue;
    for (int i = 0; i < g->ranks; i++) {
      struct message m;
      if (!g->in[i].revents) continue;
      if (!transfer(g->in[i].fd, &m, sizeof m, false)) g->in[i].fd = ~g->in[i].fd, open--;
      else if (deliver(g, g->in[i].fd, &m)) g->broken = true;
    }
  }
  return NULL;
}

static int init(void** state, uint64_t id, void* log) {
  REQUIRE(*state = driver = dlopen("libcuda.so.1", RTLD_NOW), kSystemError);
  return kSuccess;
}

static int devices(int* count) { return *count = 1, kSuccess; }

// ncclNetProperties_v12_t.
struct properties {
  const char *name, *pciPath;
  uint64_t guid;
  int memoryTypes, globalRegistration, forceFlush, megabits, port;
  float latency;
  int mostComms, mostReceives, deviceType, deviceVersion, physicalCount, physical[8];
  size_t mostPeerBytes, mostCollectiveBytes;
  int mostMultiRequests;
  int16_t rail, plane;
};
_Static_assert(sizeof(struct properties) == 128, "as in NCCL");

static int describe(int device, struct properties* p) {
  *p = (struct properties){.name = "loopback0",
                           .memoryTypes = kHostMemory | kDeviceMemory,
                           .megabits = 100000,
                           .port = 1,
                           .mostComms = 1024,
                           .mostReceives = 8,
                           .deviceType = kProxyDevice,
                           .physicalCount = 1,
                           .mostPeerBytes = 1 << 30,
                           .mostCollectiveBytes = 1 << 30,
                           .mostMultiRequests = 1,
                           .rail = -1,
                           .plane = -1};
  return kSuccess;
}

// The handle is the socket's address, which the kernel picks.
struct handle {
  socklen_t size;
  struct sockaddr_un address;
};

static int startListening(void* state, int device, struct handle* h, intptr_t* listener) {
  *h = (struct handle){sizeof h->address, {AF_UNIX}};
  REQUIRE((*listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) > 0, kSystemError);
  REQUIRE(!bind(*listener, (void*)&h->address, sizeof(sa_family_t)) && !listen(*listener, kMostRanks), kSystemError);
  REQUIRE(!getsockname(*listener, (void*)&h->address, &h->size), kSystemError);
  return kSuccess;
}

static int stopListening(intptr_t listener) { return close(listener) ? kSystemError : kSuccess; }

static int join(void* state, struct handle** handles, int ranks, int rank, intptr_t listener, struct group** out) {
  struct group* g = *out = calloc(1, sizeof *g);
  REQUIRE(g && (g->ranks = ranks) <= kMostRanks, kInternalError);
  CUDA(cuCtxGetCurrent, &context);
  REQUIRE(context, kCudaError);
  REQUIRE(!openCopier(&g->sending) && !openCopier(&g->receiving), kCudaError);
  for (int i = 0; i < ranks; i++) {
    g->out[i] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    REQUIRE(!connect(g->out[i], (void*)&handles[i]->address, handles[i]->size), kSystemError);
  }
  for (int i = 0; i < ranks; i++) {
    g->in[i] = (struct pollfd){TEMP_FAILURE_RETRY(accept4(listener, NULL, NULL, SOCK_CLOEXEC)), POLLIN};
    REQUIRE(g->in[i].fd >= 0, kSystemError);
  }
  REQUIRE(!pthread_create(&g->receiver, NULL, receive, g), kSystemError);
  return kSuccess;
}

// The copiers are left to the end of the process, since freeing them would wait for the device.
static int leave(struct group* g) {
  for (int i = 0; i < g->ranks; i++) shutdown(g->in[i].fd, SHUT_RDWR), close(g->out[i]);
  pthread_join(g->receiver, NULL);
  for (int i = 0; i < g->ranks; i++) close(~g->in[i].fd);
  return kSuccess;
}

static int createContext(struct group* g, void* config, struct group** out) { return *out = g, kSuccess; }

static int enrol(struct group* g, void* data, size_t size, int type, uint64_t flags, struct region** out) {
  REQUIRE(g->registered < kMostRegions, kInternalError);
  *(*out = &g->regions[g->registered]) = (struct region){data, size, type, g->registered};
  g->registered++;
  return kSuccess;
}

static int withdraw(struct group* g, struct region* r) { return r->base = NULL, kSuccess; }

// A request is the address of its status.
static const int completed = kSuccess, failed = kRemoteError;

static int putAndSignal(struct group* g, int queue, uint64_t from, struct region* source, size_t size, uint64_t to,
                        struct region* target, uint32_t rank, uint64_t signalOffset, struct region* signal,
                        uint64_t value, uint32_t operation, bool strong, const int** request) {
  *request = &failed;
  const char* sign = getenv("LOOPBACK_FAIL");
  if (sign && !access(sign, F_OK)) return kSuccess;
  static int turn;
  if (getenv("LOOPBACK_LOSE") && size >= 512 && !signal && ++turn % 2) return *request = &completed, kSuccess;
  size_t sent = 0;
  do {
    struct message m = {size ? target->index : 0, to + sent, size - sent < kChunk ? size - sent : kChunk};
    if ((g->holding == kMostHeld || !fits(&g->sending, m.size)) && !release(g)) return kSuccess;
    char* data = take(&g->sending, m.size);
    if (m.size) REQUIRE(!copy(&g->sending, data, source, from + sent, m.size, false), kCudaError);
    if ((sent += m.size) == size && signal) {
      m.signals = 1, m.signalRegion = signal->index, m.signalOffset = signalOffset;
      m.addend = operation == kSignalIncrement ? 1 : value;
    }
    g->held[g->holding++] = (struct held){m, rank, data};
  } while (sent < size);
  if (!signal || release(g)) *request = &completed;
  return kSuccess;
}

static int put(struct group* g, int queue, uint64_t from, struct region* source, size_t size, uint64_t to,
               struct region* target, uint32_t rank, const int** request) {
  return putAndSignal(g, queue, from, source, size, to, target, rank, 0, NULL, 0, 0, false, request);
}

static int test(struct group* g, const int* request, int* done) { return *done = *request == kSuccess, *request; }

static int lastError(struct group* g, bool* broken) { return *broken = g->broken, kSuccess; }

static int succeed(void) { return kSuccess; }

static int refuse(void) { return kInternalError; }

// ncclRma_v14_t.
const struct {
  const void *name, *init, *devices, *getProperties, *listen, *connect, *createContext, *regMrSym, *regMrSymDmaBuf,
      *deregMrSym, *destroyContext, *closeColl, *closeListen, *iput, *iputSignal, *iget, *iflush, *test, *rmaProgress,
      *queryLastError, *finalize;
} ncclRmaPlugin_v14 = {"loopback",   init,   devices,  describe, startListening, join,          createContext,
                       enrol,        refuse, withdraw, succeed,  leave,          stopListening, put,
                       putAndSignal, refuse, refuse,   test,     NULL,           lastError,     succeed};
