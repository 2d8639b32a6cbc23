// Package host is what the back ends that compute in host memory have in common: allocation, copies,
// programs that run on the caller's goroutine, and the operations of exchanges, teams and drafts.
package host

import (
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/shunt/shunt/ops"
)

// Device is all of an ops.Backend but Info and Record. The zero value is ready to use.
type Device struct {
	// Dedicated has an Await poll for DedicatedSpin without offering its core to others.
	Dedicated bool

	mappings [][]byte
	failure  error
	aborted  atomic.Pointer[error]
}

// Alloc maps memory outside Go's heap. The system commits each page when it is first written, so a large
// cache costs only what is used.
func (d *Device) Alloc(dtype ops.DType, shape ...int) (ops.Tensor, error) {
	t := ops.Tensor{DType: dtype, Shape: shape}
	mapping, err := unix.Mmap(-1, 0, max(t.Size(), 1), unix.PROT_READ|unix.PROT_WRITE,
		unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
	if err != nil {
		return ops.Tensor{}, fmt.Errorf("allocating %v in host memory: %w", t, err)
	}
	d.mappings = append(d.mappings, mapping)
	t.Host = mapping[:t.Size():t.Size()]
	return t, nil
}

// Write implements ops.Backend.
func (d *Device) Write(dst ops.Tensor, src []byte) error {
	copy(dst.Host[:len(src)], src)
	return nil
}

// Read implements ops.Backend.
func (d *Device) Read(dst []byte, src ops.Tensor) func() error {
	copy(dst, src.Host[:len(dst)])
	err := d.failure
	return func() error { return err }
}

// Abort implements ops.Backend.
func (d *Device) Abort(cause error) { d.aborted.CompareAndSwap(nil, &cause) }

// Close implements ops.Backend.
func (d *Device) Close() error {
	var errs []error
	for _, mapping := range d.mappings {
		errs = append(errs, unix.Munmap(mapping))
	}
	d.mappings = nil
	return errors.Join(errs...)
}

// Program returns a program that runs Borrow, Transfer, CopyRun, CountSaturated, calls and the operations of exchanges, teams and
// drafts itself, and every other through the function that bind returns for it.
func (d *Device) Program(list []ops.Op, bind func(ops.Op) (func(), error)) (ops.Program, error) {
	return ops.Steer(list, func(straight []ops.Op) (ops.Program, error) { return d.straight(straight, bind) }, d.Read)
}

func (d *Device) straight(list []ops.Op, bind func(ops.Op) (func(), error)) (ops.Program, error) {
	p := &program{device: d, steps: make([]func(), len(list))}
	for i, op := range list {
		p.steps[i] = d.bindCommon(op)
		if p.steps[i] != nil {
			continue
		}
		var err error
		if p.steps[i], err = bind(op); err != nil {
			return nil, err
		}
	}
	return p, nil
}

// bindCommon returns nil for an operation that is the back end's own.
func (d *Device) bindCommon(op ops.Op) func() {
	switch op := op.(type) {
	case ops.DispatchSend:
		return func() { d.dispatchSend(op) }
	case ops.FillRound:
		return func() { fillRound(op) }
	case ops.AgreeRounds:
		return func() { agreeRounds(op) }
	case ops.Forward:
		return func() { forward(op) }
	case ops.Signal:
		return func() { d.signal(op) }
	case ops.Await:
		return func() { d.await(op) }
	case ops.Borrow:
		return func() { borrow(op) }
	case ops.Transfer:
		return func() { transfer(op) }
	case ops.CopyRun:
		return func() { copyRun(op) }
	case ops.CountSaturated:
		return func() { countSaturated(op) }
	case ops.Call:
		return op.Do
	case ops.CombineSend:
		return func() { combineSend(op) }
	case ops.Sort:
		return func() { sort(op) }
	case ops.Pack:
		return func() { pack(op) }
	case ops.Layout:
		return func() { layout(op) }
	case ops.Combine:
		if op.Out.DType == ops.BF16 {
			return func() { combineToBF16(op) }
		}
	}
	if step := bindDraft(op); step != nil {
		return step
	}
	return bindTeam(op)
}

type program struct {
	device *Device
	steps  []func()
}

func (p *program) Run() error {
	for _, step := range p.steps {
		step()
	}
	return p.device.failure
}

// Live returns a count's value in this run.
func Live(c ops.Count) int { return int(ops.Elems[int32](c.Live.Host)[0]) }
