// Package dashboard serves the admin web UI. Its files are static and embedded; the page
// reads all data from the admin API and contacts no other origin.
package dashboard

import (
	"embed"
	"io/fs"
	"net/http"
)

// contentSecurityPolicy allows only same-origin resources, and no inline script or style.
// It requires Trusted Types and forbids creating a policy, so no string can be parsed as
// HTML.
const contentSecurityPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

//go:embed index.html static
var files embed.FS

// Register adds routes to mux for the page at / and its files under /static/.
func Register(mux *http.ServeMux) {
	mux.Handle("GET /{$}", newFileHandler("index.html"))
	// One route per file prevents directory listings. Walking an embed.FS cannot fail.
	_ = fs.WalkDir(files, "static", func(name string, entry fs.DirEntry, _ error) error {
		if !entry.IsDir() {
			mux.Handle("GET /"+name, newFileHandler(name))
		}
		return nil
	})
}

func newFileHandler(name string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Security-Policy", contentSecurityPolicy)
		w.Header().Set("Referrer-Policy", "same-origin")
		http.ServeFileFS(w, r, files, name)
	}
}
