package cuda

import (
	"fmt"
	"reflect"
	"slices"
	"unsafe"

	"github.com/shunt/shunt/cuda/internal/driver"
	"github.com/shunt/shunt/ops"
)

// Compile implements ops.Compiler.
func (b *Backend) Compile(list ...ops.Op) error {
	launches, err := b.target.planAll(list)
	if err != nil {
		return err
	}
	return b.card.compile(launches)
}

// planAll returns the launches of every part of a program, and allocates nothing.
func (t target) planAll(list []ops.Op) (all []launch, err error) {
	_, err = ops.Steer(list, func(straight []ops.Op) (ops.Program, error) {
		launches, err := (&planner{target: t}).plan(straight)
		all = append(all, launches...)
		return nil, err
	}, nil)
	return all, err
}

// planner returns one that allocates its scratch on this back end.
func (b *Backend) planner() *planner {
	return &planner{
		target: b.target, arena: ops.Arena{Backend: b}, scratches: b.scratch,
		health: healthArgs{b.health.device.Addr, b.health.mailboxAddr},
	}
}

// Record implements ops.Backend. A program is one graph, unless the host steers it. It then has thousands of parts, and the short
// ones are launched one by one, since the smallest graph takes 110 KiB.
func (b *Backend) Record(list ...ops.Op) (ops.Program, error) {
	const leastInGraph = 16
	steered := slices.ContainsFunc(list, func(op ops.Op) bool { _, is := op.(*ops.Decision); return is })
	return ops.Steer(list, func(straight []ops.Op) (ops.Program, error) {
		launches, err := b.planner().plan(straight)
		if err != nil {
			return nil, err
		}
		if !steered || len(launches) >= leastInGraph || slices.ContainsFunc(launches, func(l launch) bool { return l.needsGraph }) {
			return b.capture(launches)
		}
		queue, err := b.prepare(launches)
		return program{b, queue}, err
	}, b.Read)
}

// capture makes a graph of some launches.
func (b *Backend) capture(launches []launch) (ops.Program, error) {
	queue, err := b.prepare(launches)
	if err != nil {
		return nil, err
	}
	graph, err := b.stream.Capture(queue)
	if err != nil {
		return nil, b.explain(err)
	}
	b.cleanups = append(b.cleanups, graph.Destroy)
	return program{b, graph.Launch}, nil
}

// prepare loads the kernels of some launches, and returns the function that puts them on the stream.
func (b *Backend) prepare(launches []launch) (queue func() error, err error) {
	err = b.card.compile(launches)
	if err != nil {
		return nil, err
	}
	kernels := make([]*driver.Kernel, len(launches))
	for i, l := range launches {
		if l.foreign != nil {
			continue
		}
		if kernels[i], err = b.card.load(l.kernel); err != nil {
			return nil, b.explain(err)
		}
	}
	return func() error {
		for i, l := range launches {
			if l.foreign != nil {
				if err := l.foreign(b, l); err != nil {
					return err
				}
				continue
			}
			pdl := b.target.pdl && i > 0 && !launches[i-1].exclusive
			if err := b.queue(kernels[i], l, pdl); err != nil {
				return fmt.Errorf("launching %v: %w", l.kernel, err)
			}
		}
		return nil
	}, nil
}

func (b *Backend) queue(k *driver.Kernel, l launch, pdl bool) error {
	args := make([][]byte, len(l.args))
	for i, arg := range l.args {
		var err error
		if args[i], err = b.encode(arg); err != nil {
			return err
		}
	}
	grid := [2]int{l.blocks, max(l.blockRows, 1)}
	return b.stream.Launch(k, driver.Launch{Grid: grid, ClusterRows: l.clusterRows, Threads: l.threads, Shared: l.shared, Args: args, PDL: pdl})
}

// encode returns the bytes of a kernel's argument.
func (b *Backend) encode(arg any) ([]byte, error) {
	switch arg := arg.(type) {
	case ops.Tensor:
		return ops.Bytes([]uint64{arg.Addr}), nil
	case []ops.Tensor:
		addrs := make([]uint64, len(arg))
		for i, t := range arg {
			addrs[i] = t.Addr
		}
		return ops.Bytes(addrs), nil
	case []int32:
		return ops.Bytes(arg), nil
	case []panelRun:
		return ops.Bytes(arg), nil
	case tensorMap:
		return b.card.MapMatrix(arg.addr, arg.element, arg.rows, arg.rowBytes, arg.pitch, arg.boxRows)
	}
	value := reflect.New(reflect.TypeOf(arg))
	value.Elem().Set(reflect.ValueOf(arg))
	return unsafe.Slice((*byte)(value.UnsafePointer()), value.Elem().Type().Size()), nil
}

type program struct {
	backend *Backend
	queue   func() error
}

func (p program) Run() error {
	if err := p.backend.health.passOnAbort(p.backend); err != nil {
		return err
	}
	return p.backend.explain(p.queue())
}
