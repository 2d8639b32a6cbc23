// Mail in slabs: pack, then a library's sends and receives, then unpack and publish.
//
// A library that is aborted leaves slabs half written. The host sets the mailbox's flag before it aborts the library,
// so a kernel that finds the flag clear has whole slabs.
#include "mail.cuh"

struct Slab {
  Parcel parcel;  // its pointers are the sender's
  u64 flag;
  int count, arrived;
  u64 unused;

  DEVICE u32& picked(int piece, int row, int rows) { return reinterpret_cast<u32*>(this + 1)[piece * rows + row]; }
  DEVICE char* slot(const Piece& p, int slot) { return reinterpret_cast<char*>(this) + p.packed + u64(slot) * p.width; }
};
static_assert(sizeof(Slab) == 256, "slabs.go leaves that much room");

struct Slabs {
  char *out, *in, *window;
  u64 size;
  int parcels, senders, rows, phase;

  DEVICE Slab& from(int sender) const { return *reinterpret_cast<Slab*>(in + sender * size); }
};

KERNEL void pack(Slabs slabs, const Parcel* parcels, Pulse pulse, Health) {
  const bool first = blockIdx.x == 0 && threadIdx.x == 0;
  if (first && blockIdx.y == 0) {
    for (int i = 0; i < slabs.senders; i++) slabs.from(i).arrived = 0;
    pulse.beat(1);
  }
  if (blockIdx.y >= slabs.parcels) return;
  const Parcel& parcel = parcels[blockIdx.y];
  Slab& slab = *reinterpret_cast<Slab*>(slabs.out + parcel.box);
  const int count = min(*parcel.count, slabs.rows);
  if (first) slab = {parcel, *parcel.flag, count, 1, 0};

  for (int i = 0; i < parcel.pieces; i++) {
    const Piece piece = parcel.piece[i];
    for (int slot = firstSlot(); slot < count * piece.slots(); slot += slotStride()) {
      const int row = slot / piece.slots();
      const u32 picked = piece.picked(row);
      if (slot % piece.slots() == 0 && laneId() == 0) slab.picked(i, row, slabs.rows) = picked;
      if (const auto at = piece.source(slot, picked); at >= 0)
        copyByWarp(slab.slot(piece, slot), piece.data + at, piece.width);
    }
  }
}

KERNEL void unpack(Slabs slabs, Health health) {
  __shared__ int aborted;  // reading the mailbox crosses PCIe
  if (threadIdx.x == 0) aborted = health.mailbox->abort;
  __syncthreads();
  if (blockIdx.y >= slabs.senders || aborted) return;
  Slab& slab = slabs.from(blockIdx.y);
  for (int i = 0; i < slab.parcel.pieces; i++) {
    const Piece piece = slab.parcel.piece[i];
    for (int slot = firstSlot(); slot < slab.count * piece.slots(); slot += slotStride()) {
      const auto at = piece.source(slot, slab.picked(i, slot / piece.slots(), slabs.rows));
      if (at >= 0) copyByWarp(slabs.window + piece.offset + at, slab.slot(piece, slot), piece.width);
    }
  }
}

// peers: the senders, then the addressees. One block runs it.
KERNEL void publish(Slabs slabs, const int* peers, Pulse pulse, Health health) {
  if (threadIdx.x == 0) pulse.beat(1);
  if (health.mailbox->abort) {
    int late = 0;
    while (late < slabs.senders && slabs.from(late).arrived == 1) late++;
    health.fail(kAborted, peers[late % (slabs.senders + slabs.parcels)], slabs.phase);
    return;
  }
  for (int i = threadIdx.x; i < slabs.senders; i += blockDim.x) {
    const Slab& slab = slabs.from(i);
    *reinterpret_cast<u64*>(slabs.window + slab.parcel.flagOffset) = slab.flag;
  }
}
