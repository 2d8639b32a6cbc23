package cuda

import (
	"os"
	"strconv"
	"strings"
)

func tune(name string, value int) int {
	for _, kv := range strings.Split(os.Getenv("TUNE"), ",") {
		if k, v, _ := strings.Cut(kv, "="); k == name {
			value, _ = strconv.Atoi(v)
		}
	}
	return value
}
