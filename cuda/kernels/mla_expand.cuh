// What the kernels of MLA's expanded form share (ops.MLA). They give every head keys and values of its own,
// which for a long chunk is less than a third of the absorbed form's arithmetic.
//
// mla_expand_plan picks the step's last chunks for this form. After mla_rope and the absorbed form have run, the
// scratch is free, and each pass fills it for as many heads as fit: mla_expand computes their keys and values over the
// chunks' whole contexts, and mla_expand_attention attends to them. A pass that is not needed returns at once.
//
// The scratch then holds panels (see mma.cuh), ready to be copied to shared memory as they are. Each has a row for
// every position of the contexts, which are padded with zeros to whole tiles:
//
//   [ RoPE key, which all heads share | head 0: NoPE key, 2 panels | head 0: value, 2 panels | head 1 ... ]
//
// Shape: that of mla.cuh.
#pragma once
#include "mla.cuh"
#include "wgmma.cuh"

constexpr int kExpandedKeys = 128;  // in a tile
constexpr int kExpandedDim = 128;   // the channels of a NoPE key, and of a value
constexpr int kHeadPanels = 2 * kExpandedDim / kPanelK;

// A step's plan. The absorbed form takes its first two members for the step's counts.
struct Expansion {
  int absorbedTokens, absorbedChunks;
  int first, end;     // the sequences to expand
  int passHeads;      // the heads of a full pass
  int tiles;          // of all their contexts
  int firstTiles[1];  // [end - first + 1]: where each context starts, the last sequence's first

  DEVICE int firstRow(int sequence) const { return firstTiles[end - 1 - sequence] * kExpandedKeys; }
};

// One pass's share of an Expansion.
template <class Shape>
struct ExpandedPass {
  static_assert(Shape::kNopeDim == kExpandedDim && Shape::kRopeDim == kPanelK, "a key has three panels");

  const Mla<Shape>& a;
  const Expansion& plan;
  int pass;

  DEVICE int firstHead() const { return pass * plan.passHeads; }
  DEVICE int heads() const { return max(min(plan.passHeads, Shape::kHeads - firstHead()), 0); }

  // These return a row of a panel. Heads count from the pass's first.
  DEVICE bf16* ropeRow(int row) const { return a.scratch + u64(row) * kPanelK; }
  DEVICE bf16* headRow(int head, int panel, int row) const {
    return ropeRow(row) + u64(1 + head * kHeadPanels + panel) * u32(plan.tiles * kExpandedKeys * kPanelK);
  }
};
