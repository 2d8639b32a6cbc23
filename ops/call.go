package ops

// Call runs a function between its neighbours, on a rank that has failed too. Only back ends that compute in host
// memory have it: it is how their transports send.
type Call struct{ Do func() }

func (Call) op() {}
