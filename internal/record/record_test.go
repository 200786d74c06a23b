package record_test

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/rails"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// testdata/v1.json has every field of version 1, and must never be edited.
func TestVersion1OpensWhole(t *testing.T) {
	store, key := record.Store(t.TempDir()), record.Key{ContainerID: "c", IfName: "net1"}
	content, path := bytes.TrimSpace(Must(os.ReadFile("testdata/v1.json"))(t)), string(store)+"/attachments/0b030555718b9c3aa21a1f2e.json"
	OK(t, atomicfile.Write(path, content, 0o600))
	r := Must(store.Read(key))(t)
	OK(t, store.Write(r))
	Equal(t, "written again", string(Must(os.ReadFile(path))(t)), strings.Replace(string(content), `"version":1`, `"version":2`, 1))

	// An adapter's device is known by its function from now on.
	OK(t, os.WriteFile(path, bytes.Replace(content, []byte(`"softRoCE":"rxe0",`), nil, 1), 0o600))
	Equal(t, "the function", Must(store.Read(key))(t).RDMAFunction, "0000:3b:00.4")

	OK(t, os.WriteFile(path, []byte(`{"version": 3, "vf": []}`), 0o600))
	Is(t, Err(store.All()), stored.ErrNewer)
	OK(t, os.WriteFile(path, nil, 0o600))
	Equal(t, "what a power cut leaves", Must(store.Read(key))(t), nil)

	unlock := Must(store.Lock(key, false))(t)
	defer unlock()
	Is(t, Err(store.Lock(key, false)), record.ErrBusy)
}

// testdata/v2.json has every field that version 2 adds, and must never be edited.
func TestVersion2OpensWhole(t *testing.T) {
	store, key := record.Store(t.TempDir()), record.Key{ContainerID: "c", IfName: "net1"}
	content, path := bytes.TrimSpace(Must(os.ReadFile("testdata/v2.json"))(t)), string(store)+"/attachments/0b030555718b9c3aa21a1f2e.json"
	OK(t, atomicfile.Write(path, content, 0o600))
	OK(t, store.Write(Must(store.Read(key))(t)))
	Equal(t, "written again", string(Must(os.ReadFile(path))(t)), string(content))
}

func TestRailsVersion1OpensWhole(t *testing.T) {
	const content = `{"version":1,"changes":{"net1":{"settings":["arp_ignore"],"table":1048578}}}`
	store := record.Store(t.TempDir())
	changes := rails.Changes{"net1": {Settings: []rails.Setting{"arp_ignore"}, Table: 1048578}}
	OK(t, store.WriteRails("c", changes))
	path := Must(filepath.Glob(string(store) + "/rails/*"))(t)[0]
	Equal(t, "the file", string(Must(os.ReadFile(path))(t)), content)
	Equal(t, "the changes", Must(store.ReadRails("c"))(t), changes)
	OK(t, os.WriteFile(path, []byte(`{"version": 2, "changes": []}`), 0o600))
	Is(t, Err(store.ReadRails("c")), stored.ErrNewer)
}
