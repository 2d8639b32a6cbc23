package doctor

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"
)

// A broken library can crash, exit or hang in its constructor. So the steps run in a child process, which sends the
// report after each. If the child is lost, the step that it was on is blamed, and another child takes the rest.

// ChildVariable is set in the environment of a process that must call Serve.
const ChildVariable = "SHUNT_DOCTOR_CHILD"

// order is what a child is told.
type order struct {
	Exam   Exam
	Report Report
	From   int // the first step
}

// Examine runs the exam in child processes. command is a program and its arguments: it must call Serve if
// ChildVariable is set. A step that takes longer than patience is given up. What the exam finds is never an error.
func Examine(ctx context.Context, e Exam, command []string, patience time.Duration) (*Report, error) {
	o := order{Exam: e, Report: Report{Host: CPUHost(), Model: Model{Name: e.Model, Problem: e.FetchProblem}}}
	steps, driverLost := e.steps(), false
	for ; o.From < len(steps); o.From++ {
		if s := steps[o.From]; s.callsDriver && driverLost {
			*s.problem(&o.Report) = "not examined, since the CUDA driver crashes or hangs"
			continue
		}
		fate, err := o.runChild(ctx, command, len(steps), patience)
		if err != nil {
			return nil, err
		}
		if o.From < len(steps) {
			s := steps[o.From]
			*s.problem(&o.Report) = fmt.Sprintf("while %s, the process %s", s.doing, fate)
			driverLost = driverLost || s.problem(&o.Report) == &o.Report.Host.Driver.Problem
		}
	}
	e.judge(&o.Report)
	return &o.Report, nil
}

// runChild advances the order as far as one child gets, and returns how that child ended.
func (o *order) runChild(ctx context.Context, command []string, steps int, patience time.Duration) (fate string, err error) {
	input, err := json.Marshal(o)
	if err != nil {
		return "", err
	}
	// Libraries print to standard output, so reports take a pipe of their own.
	reports, childEnd, err := os.Pipe()
	if err != nil {
		return "", err
	}
	defer reports.Close()
	var output head
	child := exec.Command(command[0], command[1:]...)
	child.Env = append(os.Environ(), ChildVariable+"=1")
	child.Stdout, child.Stderr, child.ExtraFiles, child.WaitDelay = &output, &output, []*os.File{childEnd}, time.Second
	stdin, err := child.StdinPipe() // stays open: its end tells the child that its parent is gone
	if err == nil {
		err = child.Start()
	}
	if childEnd.Close(); err != nil {
		return "", fmt.Errorf("starting the process that examines the host: %w", err)
	}
	_, _ = stdin.Write(input) // a child that cannot take it sends no report either
	defer context.AfterFunc(ctx, func() { reports.Close() })()

	for decoder := json.NewDecoder(reports); o.From < steps; o.From++ {
		var r Report
		if err = errors.Join(reports.SetReadDeadline(time.Now().Add(patience)), decoder.Decode(&r)); err != nil {
			break
		}
		o.Report = r
	}

	_ = child.Process.Kill() // fails if it has ended
	ended := make(chan error, 1)
	go func() { ended <- child.Wait() }()
	select {
	case status := <-ended:
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return describeEnd(status, output.String()), ctx.Err()
		}
	case <-time.After(5 * time.Second): // stuck in the driver, where no signal reaches it
	}
	return fmt.Sprintf("gave no answer in %v.\nLook for Xid errors in `dmesg`", patience), ctx.Err()
}

func describeEnd(status error, output string) string {
	if status == nil {
		status = errors.New("exit status 0")
	}
	// Go's runtime follows the name of a signal with stacks, which say nothing of the library.
	output, _, _ = strings.Cut(output, "\nPC=")
	output, _, _ = strings.Cut(output, "\n\ngoroutine ")
	fate := fmt.Sprintf("died (%v)", status)
	if output = strings.TrimSpace(output); output != "" {
		fate += ", saying:\n" + output
	}
	return fate + "\nIf a library is at fault, reinstall it or point its SHUNT_*_LIBRARY variable at another"
}

// head keeps the start of what is written to it.
type head struct{ kept bytes.Buffer }

func (h *head) Write(p []byte) (int, error) {
	const most = 2048
	h.kept.Write(p[:min(len(p), most-h.kept.Len())])
	return len(p), nil
}

func (h *head) String() string { return h.kept.String() }

// Serve is the child's side of Examine. Of the exam it uses only Open and Plan.
func Serve(e Exam) error {
	const reportsFD = 3
	syscall.CloseOnExec(reportsFD)
	o, reports := order{Exam: e}, json.NewEncoder(os.NewFile(reportsFD, "reports"))
	if err := json.NewDecoder(os.Stdin).Decode(&o); err != nil {
		return fmt.Errorf("%s is for shunt's own use: %w", ChildVariable, err)
	}
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // however it ends, the parent has
		os.Exit(1)
	}()
	for _, s := range o.Exam.steps()[o.From:] {
		s.run(&o.Report)
		if err := reports.Encode(o.Report); err != nil {
			return err
		}
	}
	return nil
}
