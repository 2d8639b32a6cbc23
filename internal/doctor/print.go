package doctor

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"unicode"
)

// Print writes the report as text.
func (r *Report) Print(w io.Writer) error {
	_, err := io.WriteString(w, r.String())
	return err
}

// String is the report for people.
func (r *Report) String() string {
	var out bytes.Buffer
	const indent = "\n                     "
	for _, f := range r.Findings {
		fmt.Fprintf(&out, "%-8s %-10s  %s\n", f.Status, f.Check, strings.ReplaceAll(printable(f.Detail), "\n", indent))
	}
	if len(r.GPUs) == 0 {
		return out.String()
	}
	table := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nGPU\tname\tarch\tfree of total\tPCI\tNVLink\tnearest NICs")
	for i, g := range r.GPUs {
		nvlink, nics := "-", "-"
		if g.NVLinks > 0 {
			nvlink = fmt.Sprintf("%d links, to %s", g.NVLinks, cmp.Or(strings.Trim(fmt.Sprint(g.NVLinkPeers), "[]"), "no visible GPU"))
		}
		if len(g.NICs) > 0 {
			nics = strings.Join(g.NICs, " ") + ", through " + g.NICPath
		}
		fmt.Fprintf(table, "%d\t%s\tsm_%d\t%s of %s\t%s\t%s\t%s\n", i, g.Name, g.Capability, gib(g.FreeMemory), gib(g.TotalMemory), g.PCI, nvlink, nics)
	}
	table.Flush()
	return out.String()
}

// printable keeps paths, and what libraries print, from steering a terminal.
func printable(s string) string {
	return strings.Map(func(c rune) rune {
		if unicode.IsControl(c) && c != '\n' {
			return ' '
		}
		return c
	}, s)
}
