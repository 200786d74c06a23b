package api

import (
	"encoding/json"
	"errors"
	"net/http"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

func writeError(w http.ResponseWriter, err error) {
	if errors.Is(err, ErrStopping) || errors.Is(err, gsi.ErrNotReady) {
		err = nodeapi.Errorf(http.StatusServiceUnavailable, "%v", err)
	}
	nodeapi.WriteError(w, err)
}

// answer is nodeapi.Handler for a route that may be a pod's, whose work takes its turn.
func answer[T any](f func(*http.Request) (T, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var body []byte
		var err error
		inTurn(r, func() {
			var v T
			v, err = f(r)
			if err == nil {
				body, err = json.Marshal(v)
			}
		})
		if err != nil {
			writeError(w, err)
			return
		}
		nodeapi.WriteJSON(w, body)
	}
}

// filtered is answer for a function that takes the request's filter.
func filtered[T any](f func(*http.Request, *filter) (T, error)) http.HandlerFunc {
	return answer(func(r *http.Request) (none T, err error) {
		only, err := parseFilter(r)
		if err != nil {
			return none, err
		}
		return f(r, only)
	})
}
