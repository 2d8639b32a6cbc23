//go:build cgo && linux

package dl

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"unsafe"
)

const callee = `
typedef struct { unsigned char b[128]; } id;
typedef struct { unsigned char b[64]; } handle;
int third(int *out, int a, id v, int b) { *out = v.b[0] * 1000 + v.b[127]; return a - b; }
int second(int *out, handle v, int a) { *out = v.b[0] * 1000 + v.b[63]; return a; }
unsigned long wide(unsigned long a) { return a << 32; }
static __thread int depth;
int enter(void) { return ++depth; }
`

func TestCalls(t *testing.T) {
	source, path := filepath.Join(t.TempDir(), "callee.c"), filepath.Join(t.TempDir(), "callee.so")
	if err := os.WriteFile(source, []byte(callee), 0o600); err != nil {
		t.Fatal(err)
	}
	if out, err := exec.CommandContext(t.Context(), "cc", "-shared", "-fPIC", "-o", path, source).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	library, err := Open(path)
	if err != nil {
		t.Fatal(err)
	}
	var api struct {
		Third  Func `c:"third"`
		Second Func `c:"second"`
		Wide   Func `c:"wide"`
		Enter  Func `c:"enter"`
	}
	if err := library.Bind(&api); err != nil {
		t.Fatal(err)
	}
	value := make([]byte, 128)
	value[0], value[63], value[127] = 1, 2, 3
	out := uintptr(unsafe.Pointer(&calleeOut))
	if got := api.Third.CallByValue(Func{}, 0, []uintptr{out, 5, 9}, 2, value); got != -4 || calleeOut != 1003 {
		t.Errorf("128 bytes by value gave %d and %d", got, calleeOut)
	}
	if got := api.Second.CallByValue(Func{}, 0, []uintptr{out, 7}, 1, value[:64]); got != 7 || calleeOut != 1002 {
		t.Errorf("64 bytes by value gave %d and %d", got, calleeOut)
	}
	if got := api.Wide.Call(3); got != 3<<32 {
		t.Errorf("a wide result is %#x", got)
	}
	thread := NewThread()
	defer thread.Close()
	for want := int32(1); want < 100; want++ {
		var got int32
		if err := thread.Do(func() error { got = int32(api.Enter.Call()); return nil }); err != nil || got != want {
			t.Fatalf("call %d on the thread counted %d: %v", want, got, err)
		}
	}
}

var calleeOut int32
