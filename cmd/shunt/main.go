// Command shunt serves Mixture-of-Experts language models. Run shunt --help for its commands.
package main

import (
	"os"

	"github.com/shunt/shunt/internal/cli"
)

func main() { os.Exit(cli.Main(os.Args[1:])) }
