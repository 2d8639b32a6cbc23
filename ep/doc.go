// Package ep moves tokens to the ranks that hold their experts (dispatch), and the experts' outputs back (combine).
//
// Every rank owns a window of memory that its peers write into. An Exchange only describes work, as lists of
// operations; a back end records them. So the same calls serve host memory and GPUs, and on a GPU an exchange is
// part of a graph and needs nothing of the host.
//
//	h, _ := x.LowLatency(0, tokens)   // or a handle for each round of x.Throughput(tokens)
//	h.SendDispatch()                  // write each token into the windows of its experts' ranks, and signal
//	h.ReceiveDispatch()               // await every rank's signal
//	...                               // the experts read h.Received(), and write their outputs where it says
//	h.SendCombine()                   // signal
//	h.ReceiveCombine(sum)             // await, and add up each token's outputs
//
// All ranks run the same exchanges in the same order, even with no tokens, and each buffer's dispatch is followed by
// its combine. That is all that keeps a writer from a reader: docs/expert-parallelism.md has the argument.
//
// A failure reaches the caller as an *ops.ExchangeError from the back end, and poisons the whole group.
package ep
