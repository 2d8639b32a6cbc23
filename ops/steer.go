package ops

import (
	"cmp"
	"errors"
)

// The operations that the host carries out while it queues a program.

// Guard is a check of the order in which operations are queued. Its error ends Program.Run, before the operations after it are queued.
type Guard struct{ Check func() error }

// Decision takes a number to the host, for the Ifs that follow. The rank goes on meanwhile, so it is idle only if it has no
// work between this and the first of them.
type Decision struct {
	Value Tensor // I32 [1]
}

// If runs a body if a decision's value is above a bound. Program.Run waits until that is known, and the others cost nothing.
//
// The host decides because the conditional nodes of a CUDA graph cannot hold the host nodes and events of NCCL's send and receive.
type If struct {
	Decision *Decision
	Above    int
	Body     *Body
}

// Body is operations that are recorded once, however many of a program's Ifs have it.
type Body struct{ Ops []Op }

func (Guard) op()     {}
func (*Decision) op() {}
func (If) op()        {}

// Steer is a back end's Record for the operations above. It cuts a list at them, and gives record the straight runs of all others.
// read is the back end's Read.
func Steer(list []Op, record func([]Op) (Program, error), read func([]byte, Tensor) func() error) (Program, error) {
	s := steering{record: record, read: read, bodies: map[*Body]steered{}, readings: map[*Decision]*reading{}}
	p := s.cut(list)
	return p, s.err
}

type steering struct {
	record   func([]Op) (Program, error)
	read     func([]byte, Tensor) func() error
	bodies   map[*Body]steered
	readings map[*Decision]*reading
	err      error
}

// steered is a program in parts.
type steered []part

// part is the guards of a straight run, and that run, a decision or an If.
type part struct {
	guards []Guard
	queue  func() error
}

// Run goes on after a rank has failed, whose signals must still tell its peers.
func (p steered) Run() (first error) {
	for _, part := range p {
		for _, g := range part.guards {
			if err := g.Check(); err != nil {
				return cmp.Or(first, err)
			}
		}
		first = cmp.Or(first, part.queue())
	}
	return first
}

func (s *steering) cut(list []Op) (p steered) {
	var guards []Guard
	var straight []Op
	endStraight := func() {
		if len(straight)+len(guards) > 0 && s.err == nil {
			var program Program
			program, s.err = s.record(straight)
			p, guards, straight = append(p, part{guards, func() error { return program.Run() }}), nil, nil
		}
	}
	for _, op := range list {
		switch op := op.(type) {
		case Guard:
			guards = append(guards, op)
		case *Decision:
			endStraight()
			p = append(p, part{queue: s.decide(op)})
		case If:
			endStraight()
			p = append(p, part{queue: s.branch(op)})
		default:
			straight = append(straight, op)
		}
	}
	endStraight()
	return p
}

// reading is a decision's value on its way to the host.
type reading struct {
	value [1]int32
	wait  func() error // nil once it has come
}

func (r *reading) arrive() (err error) {
	if r.wait != nil {
		err, r.wait = r.wait(), nil
	}
	return err
}

func (s *steering) decide(d *Decision) func() error {
	r, read := cmp.Or(s.readings[d], &reading{}), s.read
	s.readings[d] = r
	return func() error {
		err := r.arrive()
		r.value[0] = 0
		r.wait = read(Bytes(r.value[:]), d.Value)
		return err
	}
}

func (s *steering) branch(op If) func() error {
	body, recorded := s.bodies[op.Body]
	if !recorded {
		body = s.cut(op.Body.Ops)
		s.bodies[op.Body] = body
	}
	r, above := s.readings[op.Decision], op.Above
	if r == nil {
		s.err = cmp.Or(s.err, errors.New("an If must follow its Decision, in the same program"))
	}
	return func() error {
		err := r.arrive()
		if int(r.value[0]) > above {
			err = cmp.Or(err, body.Run())
		}
		return err
	}
}
