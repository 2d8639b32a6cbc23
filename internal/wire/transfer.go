package wire

import "github.com/shunt/shunt/generate"

// vLLM's routers send a request twice. The first asks a prefill server for one token, with do_remote_decode in its
// kv_transfer_params. The second goes to a decode server, with the kv_transfer_params of the first's reply, whatever they hold.

const maxTicketBytes = 1024

// TransferParams is the kv_transfer_params of a reply.
type TransferParams struct {
	DoRemotePrefill bool     `json:"do_remote_prefill"`
	DoRemoteDecode  bool     `json:"do_remote_decode"`
	Tickets         []string `json:"tickets"` // for each prompt
}

// ReadTransfer ignores the fields of vLLM's own connectors, such as remote_host: only a ticket says whom to call.
func ReadTransfer(g *generate.Generator, r *generate.Request, body Object) {
	if !g.Limits().KVTransfer {
		body.Reject("kv_transfer_params")
		return
	}
	params := body.Get("kv_transfer_params").Object()
	handOver := params.Get("do_remote_decode")
	if r.HandOver = handOver.Flag(false); r.HandOver && body.Get("stream").Flag(false) {
		handOver.Unsupported("is not supported with stream")
	}
	if params.Get("do_remote_prefill").Flag(false) {
		for ticket := range params.Get("tickets").Items(generate.MaxChoices) {
			r.Tickets = append(r.Tickets, ticket.ShortText(maxTicketBytes))
		}
	}
}

// TransferParamsOf returns nil unless the request asked for a handover.
func TransferParamsOf(sums []generate.Delta) *TransferParams {
	p := &TransferParams{DoRemotePrefill: true}
	for _, d := range sums {
		if d.Ticket != nil {
			p.Tickets = append(p.Tickets, *d.Ticket)
		}
	}
	if p.Tickets == nil {
		return nil
	}
	return p
}
