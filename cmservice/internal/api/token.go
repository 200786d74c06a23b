package api

import (
	"crypto/subtle"
	"fmt"
	"net/http"
	"strings"

	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// shortestToken keeps a token from being guessed over the network.
const shortestToken = 16

func readToken(path string) (string, error) {
	content, err := text.ReadFile(path)
	if err == nil {
		content, err = text.UTF8(content)
	}
	if err != nil {
		return "", err
	}
	token := strings.TrimSpace(string(content))
	if len(token) < shortestToken {
		return "", fmt.Errorf("%s has fewer than %d characters; fill it from: openssl rand -hex 16", path, shortestToken)
	}
	return token, nil
}

// byToken is for the TCP port, which every pod can reach. A wrong token is an error, so
// that a scraper which is set up badly shows as down, and not as a node without pods.
func (s *Server) byToken(private, open http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		credential := r.Header.Get("Authorization")
		switch {
		case credential == "":
			open.ServeHTTP(w, r)
		case s.isToken(credential):
			private.ServeHTTP(w, r)
		default:
			w.Header().Set("WWW-Authenticate", "Bearer")
			writeError(w, nodeapi.Errorf(http.StatusUnauthorized, "this is not the bearer token of the setting metrics-token-file"))
		}
	}
}

// isToken reads the file each time, so that a Secret can be replaced under a running agent.
func (s *Server) isToken(credential string) bool {
	scheme, given, _ := strings.Cut(credential, " ")
	if s.cfg.MetricsToken == "" || !strings.EqualFold(scheme, "Bearer") {
		return false
	}
	token, err := readToken(s.cfg.MetricsToken)
	if err != nil {
		s.cfg.Log.Error("cannot read the metrics token", zap.Error(err))
		return false
	}
	return subtle.ConstantTimeCompare([]byte(given), []byte(token)) == 1
}
