//go:build cgo && linux

package dl

/*
#include <dlfcn.h>

static int share_symbols(const char *name) { return dlopen(name, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL) != 0; }
*/
import "C"

import "unsafe"

// Share lets libraries that are opened later use this one's symbols, and reports whether they can.
func (l Library) Share() bool {
	return C.share_symbols((*C.char)(unsafe.Pointer(CString(l.Name)))) != 0
}
