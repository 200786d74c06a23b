package evidence

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// A file is three lines of JSON: a header, the failures, and the connections that have ended.
// A reader stops as soon as it has what it came for.

// version is the stored format's.
const version = 1

// maxFileBytes is several times what a pod's last endings take.
const maxFileBytes = 4 << 20

type header struct {
	Version int `json:"version"`
	nodeapi.Identity
}

func encode(id nodeapi.Identity, failures []nodeapi.Failure, connections []nodeapi.Description) ([]byte, error) {
	var content bytes.Buffer
	e := json.NewEncoder(text.JSONWriter{To: &content})
	err := errors.Join(e.Encode(header{version, id}), e.Encode(failures), e.Encode(connections))
	return content.Bytes(), err
}

// reader has read the header. One of its methods may follow.
type reader struct {
	header
	rest *json.Decoder
}

func newReader(from io.Reader) (*reader, error) {
	r := &reader{rest: json.NewDecoder(io.LimitReader(from, maxFileBytes))}
	if err := r.rest.Decode(&r.header); err != nil {
		return nil, err
	}
	if r.Version != version {
		return nil, fmt.Errorf("it has format version %d, and this agent reads %d", r.Version, version)
	}
	return r, nil
}

func (r *reader) failures() ([]nodeapi.Failure, error) {
	var all []nodeapi.Failure
	if err := r.rest.Decode(&all); err != nil {
		return nil, err
	}
	return all, nil
}

// connections lists those that have an ID.
func (r *reader) connections(id string) (found []nodeapi.Description, err error) {
	if _, err := r.failures(); err != nil {
		return nil, err
	}
	var all []nodeapi.Description
	if err := r.rest.Decode(&all); err != nil {
		return nil, err
	}
	for i := range all {
		if all[i].ID == id {
			found = append(found, all[i])
		}
	}
	return found, nil
}
