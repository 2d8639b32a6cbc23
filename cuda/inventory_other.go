//go:build !cgo || !linux

package cuda

import "errors"

// TakeInventory always fails in this build.
func TakeInventory() (Inventory, error) {
	return Inventory{}, errors.New("this build of shunt has no GPU support, which needs Linux and CGO_ENABLED=1")
}
