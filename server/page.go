package server

import (
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"net/http"
	"strings"
)

var (
	//go:embed page/index.html
	pageHTML string
	//go:embed page/style.css
	pageStyle string
	//go:embed page/*.js
	pageScripts embed.FS
)

// pageScript is one module, whose files each use only those before them.
var pageScript = joinScripts("text", "api", "figures", "heatmap", "prompt", "poll")

func joinScripts(names ...string) string {
	var joined strings.Builder
	for _, name := range names {
		text, err := pageScripts.ReadFile("page/" + name + ".js")
		if err != nil {
			panic(err)
		}
		joined.Write(text)
	}
	return joined.String()
}

// The page is one reply. Its policy lets a browser run that script and that style alone, and call only this server.
var (
	pageBody   = []byte(strings.NewReplacer("/*style*/", pageStyle, "/*script*/", pageScript).Replace(pageHTML))
	pagePolicy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; " +
		"style-src " + hashSource(pageStyle) + "; script-src " + hashSource(pageScript)
)

func hashSource(text string) string {
	digest := sha256.Sum256([]byte(strings.ReplaceAll(text, "\r\n", "\n"))) // as a browser reads it
	return "'sha256-" + base64.StdEncoding.EncodeToString(digest[:]) + "'"
}

// page holds no data. A browser sends no key when it opens an address, so the page is the body of the 401 too, and asks for one.
func page(x *exchange) error {
	if err := x.authorize(); err != nil {
		x.fail(err)
	}
	x.http.SetContentType("text/html; charset=utf-8")
	x.http.Response.Header.Set("Content-Security-Policy", pagePolicy)
	x.http.Response.Header.Set("Cache-Control", "no-cache")
	x.http.Response.SetBodyRaw(x.compress(pageBody))
	return nil
}

// toPage answers a browser that opens the base URL, which is the address that the log shows. Its target is relative, since a
// proxy may have put the server under a path.
func toPage(x *exchange) error {
	target := "./"
	if strings.HasSuffix(string(x.http.Path()), "/") {
		target = "../"
	}
	x.http.Response.Header.Set("Location", target)
	x.http.SetStatusCode(http.StatusFound)
	return nil
}
