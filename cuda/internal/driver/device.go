package driver

import (
	"cmp"
	"fmt"
	"unsafe"

	"github.com/shunt/shunt/internal/dl"
)

// device asks about a visible device, which needs no context. It keeps the first error.
type device struct {
	handle int32
	err    error
}

func findDevice(ordinal int) *device {
	var none *Context
	d := &device{}
	d.err = none.call(cu.DeviceGet, uintptr(unsafe.Pointer(&d.handle)), uintptr(ordinal))
	return d
}

// attribute takes a CUdevice_attribute.
func (d *device) attribute(which uintptr) int {
	var none *Context
	var value int32
	if d.err == nil {
		d.err = none.call(cu.DeviceGetAttribute, uintptr(unsafe.Pointer(&value)), which, uintptr(d.handle))
	}
	return int(value)
}

func (d *device) capability() int {
	const major, minor = 75, 76
	return 10*d.attribute(major) + d.attribute(minor)
}

func (d *device) pciAddress() string {
	const bus, slot, domain = 33, 34, 50
	return fmt.Sprintf("%04x:%02x:%02x.0", d.attribute(domain), d.attribute(bus), d.attribute(slot))
}

// Capability returns a visible device's compute capability, as 10 * major + minor. It makes no context.
func (Driver) Capability(ordinal int) (int, error) {
	d := findDevice(ordinal)
	capability := d.capability()
	return capability, d.err
}

// PCIAddress returns a visible device's, as sysfs writes it. It makes no context.
func (Driver) PCIAddress(ordinal int) (string, error) {
	d := findDevice(ordinal)
	address := d.pciAddress()
	return address, d.err
}

// Open returns the context of a visible device.
func (Driver) Open(ordinal int) (*Context, error) {
	const multiprocessorCount = 16
	d := findDevice(ordinal)
	c := &Context{Capability: d.capability(), Multiprocessors: d.attribute(multiprocessorCount), PCIAddress: d.pciAddress()}
	if d.err != nil {
		return nil, d.err
	}
	var none *Context
	name := make([]byte, 256)
	err := cmp.Or(
		none.call(cu.DeviceGetName, uintptr(unsafe.Pointer(&name[0])), uintptr(len(name)-1), uintptr(d.handle)),
		none.call(cu.DevicePrimaryCtxRetain, uintptr(unsafe.Pointer(&c.handle)), uintptr(d.handle)))
	c.Name = dl.GoString(&name[0])
	return c, err
}
