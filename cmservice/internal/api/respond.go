package api

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

func failure(status int, format string, args ...any) error {
	return &nodeapi.Error{Status: status, Message: fmt.Sprintf(format, args...)}
}

func writeError(w http.ResponseWriter, err error) {
	e, ok := errors.AsType[*nodeapi.Error](err)
	if !ok {
		e = &nodeapi.Error{Status: http.StatusInternalServerError, Message: err.Error()}
	}
	if errors.Is(err, ErrStopping) || errors.Is(err, gsi.ErrNotReady) {
		e.Status = http.StatusServiceUnavailable
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(e.Status)
	_ = json.NewEncoder(text.JSONWriter{To: w}).Encode(e) // the caller has gone, if this fails
}

// answer makes a handler of a function that returns one JSON value.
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
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(append(text.EscapeJSON(body), '\n')) // the caller has gone, if this fails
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
