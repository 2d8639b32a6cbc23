// Command serve is shunt serve on its own.
package main

import (
	"os"

	"github.com/shunt/shunt/internal/cli"
)

func main() { os.Exit(cli.Main(append([]string{"serve"}, os.Args[1:]...))) }
