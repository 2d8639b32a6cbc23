package engine

import "github.com/shunt/shunt/ops"

// WithLoanCosts returns settings under which a GPU borrows its host's experts by the given costs.
func WithLoanCosts(c Config, costs ops.Costs) Config {
	c.loanCosts = &costs
	return c
}
