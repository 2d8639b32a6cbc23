package server

import (
	"bytes"
	"crypto/sha256"
	"crypto/subtle"
	"net/http"
	"slices"

	"github.com/shunt/shunt/openai"
)

// keyring holds digests of the keys, so that a comparison's time tells nothing of a key, not even its length.
type keyring [][sha256.Size]byte

func newKeyring(keys []string) keyring {
	var ring keyring
	for _, key := range keys {
		ring = append(ring, sha256.Sum256([]byte(key)))
	}
	return ring
}

func (ring keyring) holds(key []byte) bool {
	digest, found := sha256.Sum256(key), 0
	for _, own := range ring {
		found |= subtle.ConstantTimeCompare(digest[:], own[:])
	}
	return found == 1
}

var errKey = &openai.Error{
	Status:  http.StatusUnauthorized,
	Message: "the API key is missing or wrong; send it as Authorization: Bearer KEY",
	Code:    "invalid_api_key",
}

func (x *exchange) authorize() error {
	scheme, key, _ := bytes.Cut(x.http.Request.Header.Peek("Authorization"), []byte(" "))
	if len(x.keys) == 0 || bytes.EqualFold(scheme, []byte("Bearer")) && x.keys.holds(bytes.TrimSpace(key)) {
		return nil
	}
	x.http.Response.Header.Set("WWW-Authenticate", "Bearer")
	return errKey
}

// allowOrigin sets the CORS headers for an origin that is allowed. It reports whether the request was that origin's
// preflight, which is then answered: a browser sends no key with one.
func (x *exchange) allowOrigin() (preflight bool) {
	in, out, allowed := &x.http.Request.Header, &x.http.Response.Header, x.config.AllowedOrigins
	if len(allowed) == 0 {
		return false
	}
	out.Add("Vary", "Origin")
	origin := string(in.Peek("Origin"))
	if slices.Contains(allowed, "*") {
		origin = "*"
	} else if !slices.Contains(allowed, origin) {
		return false
	}
	out.Set("Access-Control-Allow-Origin", origin)
	out.Set("Access-Control-Expose-Headers", "X-Request-Id, Retry-After")
	if !x.http.IsOptions() {
		return false
	}
	out.Set("Access-Control-Allow-Methods", "GET, POST")
	out.Set("Access-Control-Allow-Headers", "Authorization, *") // the wildcard covers all but that one
	out.Set("Access-Control-Max-Age", "600")
	x.http.SetStatusCode(http.StatusNoContent)
	return true
}
