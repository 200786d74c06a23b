package nodeapi

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// Errorf makes an error that a route answers with the given status.
func Errorf(status int, format string, args ...any) error {
	return &Error{Status: status, Message: fmt.Sprintf(format, args...)}
}

// WriteError answers with an error. One that has no status of its own gets 500.
func WriteError(w http.ResponseWriter, err error) {
	e, ok := errors.AsType[*Error](err)
	if !ok {
		e = &Error{Status: http.StatusInternalServerError, Message: err.Error()}
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(e.Status)
	_ = json.NewEncoder(text.JSONWriter{To: w}).Encode(e) // the caller has gone, if this fails
}

// WriteJSON answers with one value, which is already encoded.
func WriteJSON(w http.ResponseWriter, body []byte) {
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(append(text.EscapeJSON(body), '\n')) // the caller has gone, if this fails
}

// Handler makes a route of a function that returns one JSON value.
func Handler[T any](f func(*http.Request) (T, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var body []byte
		v, err := f(r)
		if err == nil {
			body, err = json.Marshal(v)
		}
		if err != nil {
			WriteError(w, err)
			return
		}
		WriteJSON(w, body)
	}
}

// ReadBody decodes a request's JSON. what names it in errors.
func ReadBody[T any](r *http.Request, what string) (v T, err error) {
	body, err := io.ReadAll(http.MaxBytesReader(nil, r.Body, text.MaxFile))
	if err == nil {
		err = json.Unmarshal(body, &v)
	}
	if err != nil {
		return v, Errorf(http.StatusBadRequest, "%s: %v", what, err)
	}
	return v, nil
}
