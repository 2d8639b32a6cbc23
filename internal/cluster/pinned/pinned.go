// Package pinned sets up TLS between parties that know each other's public keys, and so need no authority.
package pinned

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"slices"
)

// ErrStranger is a handshake's error if the other side has none of the trusted keys.
var ErrStranger = errors.New("the other side's key is not a trusted one")

// Config serves both ends of a connection. Each proves that it has its key, and accepts only the trusted ones.
func Config(key ed25519.PrivateKey, trusted ...ed25519.PublicKey) (*tls.Config, error) {
	certificate, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, key.Public(), key)
	if err != nil {
		return nil, err
	}
	return &tls.Config{
		MinVersion:   tls.VersionTLS13,
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		ClientAuth:   tls.RequireAnyClientCert,
		// This skips chains and names. The handshake still proves the key, which VerifyConnection checks.
		InsecureSkipVerify: true,
		VerifyConnection: func(s tls.ConnectionState) error {
			if Peer(s, trusted) < 0 {
				return ErrStranger
			}
			return nil
		},
		SessionTicketsDisabled: true, DynamicRecordSizingDisabled: true,
	}, nil
}

// Shared is the Config of parties that all derive one key from a seed of [ed25519.SeedSize] bytes, and trust only that.
func Shared(seed []byte) (*tls.Config, error) {
	key := ed25519.NewKeyFromSeed(seed)
	return Config(key, key.Public().(ed25519.PublicKey))
}

// Peer returns the index of the other side's key, or -1.
func Peer(s tls.ConnectionState, keys []ed25519.PublicKey) int {
	return slices.IndexFunc(keys, func(key ed25519.PublicKey) bool {
		return len(s.PeerCertificates) > 0 && key.Equal(s.PeerCertificates[0].PublicKey)
	})
}
