//go:build !cgo || !linux

package dl

// Share is never reached in this build, since no library opens.
func (Library) Share() bool { return false }
