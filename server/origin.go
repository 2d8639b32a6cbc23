package server

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/valyala/fasthttp"

	"github.com/shunt/shunt/generate"
)

// A web page can make its visitor's browser call any server that the visitor can reach. Two headers give it away.
// Origin names the page. If the page's owner has pointed its own name at this server ("DNS rebinding"), the page
// counts as the server's own, but Host then has that name.

// everyone stands for all origins, or all hosts.
const everyone = "*"

var hostName = regexp.MustCompile(`^[a-z0-9_-]+(\.[a-z0-9_-]+)*$`)

// ParseOrigin returns an entry of [Config.AllowedOrigins] as a browser would send it, or why no browser ever would.
func ParseOrigin(text string) (string, error) {
	if text == everyone || text == "null" { // the origin of a local file
		return text, nil
	}
	u, err := url.Parse(strings.ToLower(text))
	switch {
	case strings.Contains(text, everyone):
		return "", fmt.Errorf("%q is a pattern; name each origin, or give * alone for all", text)
	case err != nil || u.Scheme == "" || u.Host == "":
		return "", fmt.Errorf("%q is not an origin, such as https://example.com or http://localhost:3000", text)
	case !isAddress(u.Hostname()) && !hostName.MatchString(u.Hostname()):
		return "", fmt.Errorf("%q does not have a host's name in ASCII, as browsers send it", text)
	case u.User != nil || strings.Trim(u.Path, "/") != "" || u.RawQuery != "" || u.Fragment != "":
		return "", fmt.Errorf("%q has more than an origin; write %s://%s", text, u.Scheme, u.Host)
	}
	implied := map[string]string{"http": ":80", "https": ":443"}[u.Scheme]
	return u.Scheme + "://" + strings.TrimSuffix(strings.TrimSuffix(u.Host, implied), ":"), nil
}

// ParseHost returns an entry of [Config.AllowedHosts] in the form that is compared, or why it can match no request.
// A port is left out, since any is allowed.
func ParseHost(text string) (string, error) {
	name := nameOf(text)
	switch {
	case text == everyone:
		return text, nil
	case strings.Contains(text, "/") || !isAddress(name) && !hostName.MatchString(name):
		return "", fmt.Errorf("%q is not a host's name, such as llm.example.com, nor * for all", text)
	}
	return name, nil
}

// nameOf returns the name or the address in a Host header.
func nameOf(host string) string {
	return strings.TrimSuffix(strings.ToLower((&url.URL{Host: host}).Hostname()), ".")
}

func isAddress(name string) bool {
	_, err := netip.ParseAddr(name)
	return err == nil
}

// sites says which pages may call a server, and by which names.
type sites struct {
	origins, hosts []string
	anyHost        bool // a request may have any name in Host
	anyOwnPage     bool // a page counts as the server's own under any name
}

// newSites reads the config of a server that listens at address. Hosts are checked if the config names some, and
// otherwise only where being local is all that guards the server. On another address programs may use any name, such as a
// service's, but without a key pages may not: a container that listens on every address is often published on loopback alone.
func newSites(config Config, address net.Addr) (sites, error) {
	origins, originsErr := parseAll(config.AllowedOrigins, ParseOrigin)
	hosts, hostsErr := parseAll(config.AllowedHosts, ParseHost)
	tcp, ok := address.(*net.TCPAddr)
	local, keyed, all := ok && tcp.IP.IsLoopback(), len(config.APIKeys) > 0, slices.Contains(hosts, everyone)
	s := sites{
		origins: origins, hosts: append(hosts, nameOf(config.Host)),
		anyHost: all || len(hosts) == 0 && (keyed || !local), anyOwnPage: all || keyed,
	}
	return s, errors.Join(originsErr, hostsErr)
}

func parseAll(texts []string, parse func(string) (string, error)) (parsed []string, err error) {
	for _, text := range texts {
		entry, err := parse(text)
		if err != nil {
			return nil, err
		}
		parsed = append(parsed, entry)
	}
	return parsed, nil
}

// check refuses a request that comes from a foreign page, or by a foreign name.
func (s sites) check(h *fasthttp.RequestHeader) error {
	name, origin := nameOf(string(h.Host())), string(h.Peek("Origin"))
	if !s.allowsHost(name) {
		message := fmt.Sprintf("this server does not answer to the name %.100q; use localhost, or add the name to its allowed hosts", name)
		return &generate.Error{Status: http.StatusForbidden, Message: message, Code: "host_not_allowed"}
	}
	if origin != "" && s.grant(origin) == "" && !s.isOwn(origin, h) {
		message := fmt.Sprintf("pages of %.100q may not call this server; add that to its allowed origins", origin)
		return &generate.Error{Status: http.StatusForbidden, Message: message, Code: "origin_not_allowed"}
	}
	if origin == "" && isPlainBrowserRead(h) && !s.ownsPagesOf(name) && !s.allowsPagesOf(name) {
		message := fmt.Sprintf("this server has no API key, so over plain HTTP it answers a browser only under a name that it knows; "+
			"use its IP address, add %.100q to its allowed origins, or set a key", "http://"+string(h.Host()))
		return &generate.Error{Status: http.StatusForbidden, Message: message, Code: "origin_not_allowed"}
	}
	return nil
}

// isPlainBrowserRead finds a page that reads from its own origin over plain HTTP, and so sends neither Origin nor Sec-Fetch-Mode.
// What marks it is Accept-Language, which a page can change but not remove. Probes, scrapers and most clients' libraries send
// none, or like Node's fetch send Sec-Fetch-Mode too, which a page cannot add.
func isPlainBrowserRead(h *fasthttp.RequestHeader) bool {
	return (h.IsGet() || h.IsHead()) && len(h.PeekAll("Accept-Language")) > 0 && len(h.Peek("Sec-Fetch-Mode")) == 0
}

// allowsPagesOf reports whether an allowed origin has a name. Ports are not compared, since a proxy may pass Host on without its own.
func (s sites) allowsPagesOf(name string) bool {
	return slices.ContainsFunc(s.origins, func(origin string) bool {
		_, host, _ := strings.Cut(origin, "://")
		return origin == everyone || nameOf(host) == name
	})
}

// allowsHost passes a request with no Host, which is not a browser's.
func (s sites) allowsHost(name string) bool { return s.anyHost || name == "" || s.knowsHost(name) }

// knowsHost passes every address, which unlike a name cannot be pointed elsewhere.
func (s sites) knowsHost(name string) bool {
	return isAddress(name) || name == "localhost" || strings.HasSuffix(name, ".localhost") || slices.Contains(s.hosts, name)
}

// privateName matches the names that nobody can register in the public DNS: a single label, or one under a reserved domain.
var privateName = regexp.MustCompile(`^[^.]+$|\.(local|internal|home\.arpa)$`)

// ownsPagesOf reports whether a page that is served under a name counts as the server's own.
func (s sites) ownsPagesOf(name string) bool {
	return s.anyOwnPage || s.knowsHost(name) || privateName.MatchString(name)
}

// isOwn reports whether origin is that of the server's own page. The browser's word on that comes first, since a proxy
// may have changed the scheme or Host. Browsers give it only over HTTPS and to local hosts, where no name can be rebound.
func (s sites) isOwn(origin string, h *fasthttp.RequestHeader) bool {
	if site := h.Peek("Sec-Fetch-Site"); len(site) > 0 {
		return string(site) == "same-origin"
	}
	_, host, found := strings.Cut(origin, "://")
	return found && strings.EqualFold(host, string(h.Host())) && s.ownsPagesOf(nameOf(host))
}

// grant returns the Access-Control-Allow-Origin for an origin, which is empty unless that is allowed.
func (s sites) grant(origin string) string {
	switch {
	case slices.Contains(s.origins, everyone):
		return everyone
	case slices.Contains(s.origins, strings.ToLower(origin)):
		return origin
	}
	return ""
}

// allowOrigin sets the CORS headers for an origin that is allowed. It reports whether the request was that origin's
// preflight, which is then answered: a browser sends no key with one.
func (x *exchange) allowOrigin() (preflight bool) {
	if len(x.sites.origins) == 0 {
		return false
	}
	out := &x.http.Response.Header
	out.Add("Vary", "Origin")
	granted := x.sites.grant(string(x.http.Request.Header.Peek("Origin")))
	if granted == "" {
		return false
	}
	out.Set("Access-Control-Allow-Origin", granted)
	out.Set("Access-Control-Expose-Headers", "X-Request-Id, Request-Id, Retry-After")
	if !x.http.IsOptions() {
		return false
	}
	out.Set("Access-Control-Allow-Methods", "GET, POST, DELETE")
	out.Set("Access-Control-Allow-Headers", "Authorization, *") // the wildcard covers all but that one
	out.Set("Access-Control-Max-Age", "600")
	x.http.SetStatusCode(http.StatusNoContent)
	return true
}
