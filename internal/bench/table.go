package bench

import (
	"fmt"
	"io"
	"text/tabwriter"
)

// printTable prints a title, and then rows whose cells end in tabs.
func printTable(w io.Writer, h Hardware, header string, rows []string) error {
	table := tabwriter.NewWriter(w, 0, 0, 3, ' ', tabwriter.AlignRight)
	fmt.Fprintf(table, "%s; devices: %d, ranks: %d\n%s\n", h.Name, h.Devices, h.Ranks, header)
	for _, row := range rows {
		fmt.Fprintln(table, row)
	}
	return table.Flush()
}

// limitCells returns the cells of a limit and of the share reached.
func limitCells(limit, share float64) string {
	if limit == 0 {
		return "-\t-\t"
	}
	return fmt.Sprintf("%.1f\t%.0f%%\t", limit, 100*share)
}
