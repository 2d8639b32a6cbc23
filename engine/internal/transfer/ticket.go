package transfer

import (
	"crypto/hmac"
	"crypto/pbkdf2"
	"crypto/sha256"
	"crypto/tls"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/internal/cluster/pinned"
)

// version changes with tickets and with the messages. It goes into all keys, so servers of two versions are strangers.
const version = "shunt kv transfer 2"

// Secret is what the servers that share a token derive from it. The token itself never travels.
type Secret struct {
	tls     *tls.Config
	signing []byte
}

// NewSecret is slow on purpose: whoever has a ticket can test guesses of the token against it.
func NewSecret(token string) (*Secret, error) {
	const leastToken = 16
	if token = strings.TrimSpace(token); len(token) < leastToken {
		return nil, fmt.Errorf("the cluster's token must have %d characters or more; `openssl rand -hex 16` makes one", leastToken)
	}
	seed, err := pbkdf2.Key(sha256.New, token, []byte(version), 1<<17, sha256.Size)
	if err != nil {
		return nil, err
	}
	config, err := pinned.Shared(mac(seed, "tls"))
	return &Secret{tls: config, signing: mac(seed, "tickets")}, err
}

func mac(key []byte, text string) []byte {
	h := hmac.New(sha256.New, key)
	h.Write([]byte(text))
	return h.Sum(nil)
}

// ticket says where a prompt's cache waits. It passes through routers and clients, so it is signed, together with the key of the
// prompt's last page. That stands for the tokens, the tenant and the salt.
type ticket struct {
	Address string `json:"address"`
	Hold    string `json:"hold"`
	Expires int64  `json:"expires"` // in Unix seconds
}

var (
	errForged  = errors.New("the ticket was not signed with this server's token for this prompt, API key and salt")
	errExpired = errors.New("the ticket has expired")
)

// sign returns the ticket's JSON in base 64, a dot, and the signature.
func (s *Secret) sign(t ticket, last kvcache.Key) string {
	fields, _ := json.Marshal(t) // it has only texts and a number
	body := base64.RawURLEncoding.EncodeToString(fields)
	return body + "." + s.signature(body, last)
}

func (s *Secret) signature(body string, last kvcache.Key) string {
	return base64.RawURLEncoding.EncodeToString(mac(s.signing, string(last.Hash[:])+body))
}

func (s *Secret) verify(signed string, last kvcache.Key, now time.Time) (t ticket, err error) {
	body, signature, _ := strings.Cut(signed, ".")
	if !hmac.Equal([]byte(signature), []byte(s.signature(body, last))) {
		return t, errForged
	}
	fields, err := base64.RawURLEncoding.DecodeString(body)
	if err == nil {
		err = json.Unmarshal(fields, &t)
	}
	if err == nil && now.Unix() > t.Expires {
		err = errExpired
	}
	return t, err
}
