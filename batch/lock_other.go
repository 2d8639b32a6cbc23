//go:build !unix

package batch

import "os"

func tryLock(*os.File) bool { return true }
