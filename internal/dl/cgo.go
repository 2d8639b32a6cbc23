//go:build cgo && linux

package dl

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

typedef uintptr_t word;

static word open_library(const char *name, char *error, size_t size) {
	void *handle = dlopen(name, RTLD_NOW);
	if (!handle) snprintf(error, size, "%s", dlerror());
	return (word)handle;
}

static int share_symbols(const char *name) { return dlopen(name, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL) != 0; }

static word find_symbol(word handle, const char *name) { return (word)dlsym((void *)handle, name); }

// On Linux for amd64 and arm64 every integer parameter takes one register or stack slot, and the caller clears the
// stack. So one signature serves all.
static word call(word first, word first_arg, word f, const word *a) {
	int status = first ? ((int (*)(word))first)(first_arg) : 0;
	if (status) return status;
	return ((word (*)(word, word, word, word, word, word, word, word, word, word, word, word))f)(
		a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11]);
}

typedef struct { word words[16]; } large;

// A struct of over 16 bytes takes no register on amd64: it lies on the stack, where a smaller one is the start of ours.
// On arm64 the address of a copy stands in its place.
static word call_by_value(word first, word first_arg, word f, word *a, int position, large *value) {
#ifdef __x86_64__
	int status = first ? ((int (*)(word))first)(first_arg) : 0;
	if (status) return status;
	for (int i = position; i < 6; i++) a[i] = a[i + 1];
	return ((word (*)(word, word, word, word, word, word, large))f)(a[0], a[1], a[2], a[3], a[4], a[5], *value);
#else
	a[position] = (word)value;
	return call(first, first_arg, f, a);
#endif
}
*/
import "C"

import (
	"errors"
	"unsafe"
)

// Open loads a library by its path, or by its name from the loader's path.
func Open(name string) (Library, error) {
	var message [1024]byte
	handle := C.open_library((*C.char)(unsafe.Pointer(CString(name))), (*C.char)(unsafe.Pointer(&message)), C.size_t(len(message)))
	if handle == 0 {
		return Library{}, errors.New(GoString(&message[0]))
	}
	return Library{Name: name, handle: uintptr(handle)}, nil
}

// Share lets libraries that are opened later use this one's symbols, and reports whether they can.
func (l Library) Share() bool {
	return C.share_symbols((*C.char)(unsafe.Pointer(CString(l.Name)))) != 0
}

func (l Library) symbol(name string) uintptr {
	return uintptr(C.find_symbol(C.word(l.handle), (*C.char)(unsafe.Pointer(CString(name)))))
}

func words(args []uintptr) (all [12]C.word) {
	for i, a := range args {
		all[i] = C.word(a)
	}
	return all
}

func (f Func) call(first Func, arg uintptr, args []uintptr) uintptr {
	all := words(args)
	return uintptr(C.call(C.word(first.addr), C.word(arg), C.word(f.addr), &all[0]))
}

func (f Func) callByValue(first Func, arg uintptr, args []uintptr, position int, value []byte) uintptr {
	all, copied := words(args), C.large{}
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&copied)), unsafe.Sizeof(copied)), value)
	return uintptr(C.call_by_value(C.word(first.addr), C.word(arg), C.word(f.addr), &all[0], C.int(position), &copied))
}
