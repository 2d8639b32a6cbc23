package cluster

import (
	"cmp"
	"crypto/ed25519"
	"crypto/pbkdf2"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/shunt/shunt/internal/cluster/pinned"
)

// TokenVariable holds the secret of a cluster.
const TokenVariable = "SHUNT_CLUSTER_TOKEN"

const (
	// protocol changes with the frames, and with the messages that they carry.
	protocol = 6
	// greeting is the time in which a connection must prove the token and say hello.
	greeting = 10 * time.Second
	// reminder is how often a node that waits says what for.
	reminder = 10 * time.Second

	leastToken, mostLocals = 16, 256
	// mostDifferences is how many a refusal names.
	mostDifferences = 8
)

// credentials derives a key from the token, which itself never travels. Anyone can ask the leader for the public half and
// test guesses against it, so the token must be long, and each guess is made costly.
func credentials(token string) (*tls.Config, error) {
	token = strings.TrimSpace(token)
	if len(token) < leastToken {
		return nil, fmt.Errorf("several nodes need the same secret of %d characters or more in %s; `openssl rand -hex 16` makes one", leastToken, TokenVariable)
	}
	seed, err := pbkdf2.Key(sha256.New, token, []byte("shunt cluster"), 1<<17, ed25519.SeedSize)
	if err != nil {
		return nil, err
	}
	return pinned.Shared(seed)
}

// hello asks to join with one rank.
type hello struct {
	Protocol      int
	Nodes, Node   int
	Local, Locals int
	Host, Address string
	Facts         map[string]string
}

// check names all that keeps a joiner out.
func (h hello) check(c Config) error {
	switch {
	case h.Protocol != protocol:
		return fmt.Errorf("it speaks protocol %d, and the leader %d: run the same release of shunt on all nodes", h.Protocol, protocol)
	case h.Nodes != c.Nodes.Count:
		return fmt.Errorf("--nnodes is %d there, and %d on the leader", h.Nodes, c.Nodes.Count)
	case h.Node < 1 || h.Node >= h.Nodes || h.Local < 0 || h.Local >= h.Locals || h.Locals > mostLocals:
		return fmt.Errorf("there is no rank %d of %d on a node %d", h.Local, h.Locals, h.Node)
	}
	names := slices.AppendSeq(slices.Collect(maps.Keys(c.Facts)), maps.Keys(h.Facts))
	slices.Sort(names)
	var differences []string
	for _, name := range slices.Compact(names) {
		if theirs, ours := h.Facts[name], c.Facts[name]; theirs != ours {
			differences = append(differences, fmt.Sprintf("%s is %s there, and %s on the leader", name, cmp.Or(theirs, "absent"), cmp.Or(ours, "absent")))
		}
	}
	if more := len(differences) - mostDifferences; more > 0 { // another model differs in hundreds of files
		differences = append(differences[:mostDifferences], fmt.Sprint("and ", more, " more"))
	}
	if differences != nil {
		return errors.New(strings.Join(differences, "; "))
	}
	return nil
}
