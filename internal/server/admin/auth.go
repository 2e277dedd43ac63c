package admin

import (
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"

	"github.com/weir/weir/internal/transport/bearer"
)

// requireAuthorization calls next only for authorized requests. If token is set, the
// request must carry it as a bearer token or, from the same origin, as a Basic password.
// If token is empty, the request must be local and same-origin.
func requireAuthorization(token string, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Cache-Control", "no-store")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		_, password, _ := r.BasicAuth()
		switch {
		case token != "" && bearer.Equal(bearer.ParseHeader(r.Header.Get("Authorization")), token):
		case token != "" && !bearer.Equal(password, token):
			// A browser cannot prompt for a bearer token, but can prompt for a Basic password.
			w.Header().Add("WWW-Authenticate", `Basic realm="Weir: the password is the admin token", charset="UTF-8"`)
			w.Header().Add("WWW-Authenticate", "Bearer")
			writeError(w, http.StatusUnauthorized, "the admin token is missing or incorrect; set WEIR_ADMIN_TOKEN to the server's token")
			return
		case token == "" && !isLocal(r):
			writeError(w, http.StatusForbidden, "without an admin token, only localhost requests are accepted; set WEIR_ADMIN_TOKEN on the server")
			return
		case !isSameOrigin(r): // prevents CSRF: a browser attaches cached Basic credentials automatically
			writeError(w, http.StatusForbidden, "cross-origin requests are refused; open the address directly")
			return
		}
		next.ServeHTTP(w, r)
	})
}

// isLocal reports whether r comes directly from a loopback peer. It checks Host to
// prevent DNS rebinding, and the forwarding headers to exclude a local reverse proxy.
func isLocal(r *http.Request) bool {
	proxied := r.Header.Get("X-Forwarded-For") != "" || r.Header.Get("Forwarded") != ""
	return isLoopback(r.RemoteAddr) && isLoopback(r.Host) && !proxied
}

func isLoopback(hostPort string) bool {
	host, _, err := net.SplitHostPort(hostPort)
	if err != nil {
		host = strings.Trim(hostPort, "[]")
	}
	address, _ := netip.ParseAddr(host)
	return address.IsLoopback() || strings.EqualFold(host, "localhost")
}

func isSameOrigin(r *http.Request) bool {
	if fetchSite := r.Header.Get("Sec-Fetch-Site"); fetchSite != "" && fetchSite != "same-origin" && fetchSite != "none" {
		return false
	}
	origin := r.Header.Get("Origin")
	originURL, err := url.Parse(origin)
	return origin == "" || err == nil && strings.EqualFold(originURL.Host, r.Host)
}
