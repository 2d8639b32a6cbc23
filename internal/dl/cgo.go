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

static word find_symbol(word handle, const char *name) { return (word)dlsym((void *)handle, name); }

// On Linux for amd64 and arm64 every integer parameter takes one register or stack slot, and the caller clears the
// stack. So one signature serves all.
static word call(word first, word first_arg, word f, const word *a) {
	int status = first ? ((int (*)(word))first)(first_arg) : 0;
	if (status) return status;
	return ((word (*)(word, word, word, word, word, word, word, word, word, word, word, word))f)(
		a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11]);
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

func (l Library) symbol(name string) uintptr {
	return uintptr(C.find_symbol(C.word(l.handle), (*C.char)(unsafe.Pointer(CString(name)))))
}

// CallAfter calls first(arg), if first is found, and unless that fails calls f on the same thread. It returns
// the last call's status. The caller keeps alive, and on the heap, whatever args point to.
func (f Func) CallAfter(first Func, arg uintptr, args []uintptr) int {
	var all [12]C.word
	for i, a := range args {
		all[i] = C.word(a)
	}
	return int(int32(C.call(C.word(first.addr), C.word(arg), C.word(f.addr), &all[0])))
}
