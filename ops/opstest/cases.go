package opstest

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/shunt/shunt/ops"
)

// Case is one of the cases of Run that need a single back end, for use outside a test.
type Case struct {
	Name string
	body func(*rig)
}

// Cases returns every Case. The operations take turns, so that a caller short of time can stop anywhere.
func Cases() (cases []Case) {
	turn, seen := map[string]int{}, map[string]int{}
	for _, c := range soloCases() {
		operation, _, _ := strings.Cut(c.name, "/")
		seen[operation]++
		turn[c.name], cases = seen[operation], append(cases, Case{c.name, c.body})
	}
	slices.SortStableFunc(cases, func(a, b Case) int { return cmp.Compare(turn[a.Name], turn[b.Name]) })
	return cases
}

// Check runs the case on a new back end, which the caller closes.
func (c Case) Check(b ops.Backend) error {
	if failures := (testCase{c.Name, c.body}).run(func() ops.Backend { return b }); len(failures) > 0 {
		return errors.New(summarize(failures))
	}
	return nil
}
