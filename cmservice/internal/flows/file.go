package flows

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// A file is lines of JSON: a header, and then the flows without what the header has.
const version = 1

// maxFileBytes is more than a full table takes.
const maxFileBytes = 32 << 20

type header struct {
	Version stored.Version `json:"version"`
	nodeapi.Identity
	Labels map[string]string `json:"labels,omitempty"`
	// Count is that of the flows, so that a file which was cut at the end of a line is noticed.
	Count int `json:"count"`
}

func writeFile(path string, id nodeapi.Identity, flows []nodeapi.Flow) error {
	h := header{Version: version, Identity: id, Count: len(flows)}
	if len(flows) > 0 {
		h.Labels = flows[0].Labels
	}
	var content bytes.Buffer
	e := json.NewEncoder(text.JSONWriter{To: &content})
	err := e.Encode(h)
	for _, f := range flows {
		f.Identity, f.Labels = nodeapi.Identity{}, nil
		err = errors.Join(err, e.Encode(f))
	}
	if err != nil {
		return err
	}
	return stored.Write(path, version, content.Bytes())
}

// readFile reads only the header, unless the pod is wanted. After an error it still gives the flows before that.
func readFile(path string, isWanted func(nodeapi.Identity) bool) ([]nodeapi.Flow, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return decode(file, isWanted)
}

func decode(from io.Reader, isWanted func(nodeapi.Identity) bool) (flows []nodeapi.Flow, err error) {
	d := json.NewDecoder(io.LimitReader(from, maxFileBytes))
	var h header
	if err := d.Decode(&h); err != nil {
		return nil, err
	}
	if !isWanted(h.Identity) {
		return nil, nil
	}
	if h.Version != version {
		return nil, fmt.Errorf("it has format version %d, and this agent reads %d", h.Version, version)
	}
	for range h.Count {
		var f nodeapi.Flow
		if err := d.Decode(&f); err != nil {
			return flows, err
		}
		f.Identity, f.Labels = h.Identity, h.Labels
		flows = append(flows, f)
	}
	return flows, nil
}

// unreadable stands for the flows of a file that could not be read whole.
func unreadable(id nodeapi.Identity, at time.Time, cause error) nodeapi.Flow {
	return nodeapi.Flow{Identity: id, Verdict: nodeapi.Lost, First: at, Last: at, Rule: "some stored flows cannot be read: " + cause.Error()}
}
