package dl

import (
	"fmt"
	"runtime"
	"slices"
)

// Call returns the whole result of f: an address, or a status in the low 32 bits. An argument written as
// uintptr(unsafe.Pointer(p)) stays alive and in place.
//
//go:uintptrescapes
//go:noinline
func (f Func) Call(args ...uintptr) uintptr { return f.call(Func{}, 0, args) }

// CallAfter calls first(arg), if first is found, and unless that fails calls f on the same thread. It returns
// the last call's status. The caller keeps alive, and on the heap, whatever args point to.
func (f Func) CallAfter(first Func, arg uintptr, args []uintptr) int {
	return int(int32(f.call(first, arg, args)))
}

// CallByValue is CallAfter for a function that takes one struct of 17 to 128 bytes by value. The struct is parameter
// number position, from 0, and args are the others, six at most.
func (f Func) CallByValue(first Func, arg uintptr, args []uintptr, position int, value []byte) int {
	if len(value) <= 16 || len(value) > 128 || len(args) > 6 {
		panic(fmt.Sprintf("dl: cannot pass %s a struct of %d bytes and %d more arguments", f.Name, len(value), len(args)))
	}
	return int(int32(f.callByValue(first, arg, slices.Insert(slices.Clone(args), position, 0), position, value)))
}

// Thread is one thread of the operating system, for a library that keeps state in the thread that calls it.
type Thread struct{ work chan func() }

// NewThread starts a thread.
func NewThread() Thread {
	t := Thread{make(chan func())}
	go func() {
		runtime.LockOSThread() // never undone, so the thread ends with its state
		for f := range t.work {
			f()
		}
	}()
	return t
}

// Start waits until the thread is free and has it run f. The caller may give up on the result.
func (t Thread) Start(f func() error) <-chan error {
	result := make(chan error, 1)
	t.work <- func() { result <- f() }
	return result
}

// Do runs f on the thread, and returns its error.
func (t Thread) Do(f func() error) error { return <-t.Start(f) }

// Close ends the thread once it is free.
func (t Thread) Close() { close(t.work) }
