package record_test

import (
	"bytes"
	"os"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// testdata/v1.json has every field of version 1, and must never be edited.
func TestVersion1OpensWhole(t *testing.T) {
	store, key := record.Store(t.TempDir()), record.Key{ContainerID: "c", IfName: "net1"}
	stored, path := bytes.TrimSpace(Must(os.ReadFile("testdata/v1.json"))(t)), string(store)+"/attachments/0b030555718b9c3aa21a1f2e.json"
	OK(t, atomicfile.Write(path, stored, 0o600))
	r := Must(store.Read(key))(t)
	OK(t, store.Write(r))
	Equal(t, "written again", string(Must(os.ReadFile(path))(t)), string(stored))

	OK(t, os.WriteFile(path, []byte(`{"version": 2, "vf": []}`), 0o600))
	Is(t, Err(store.All()), record.ErrNewer)
	OK(t, os.WriteFile(path, nil, 0o600))
	Equal(t, "what a power cut leaves", Must(store.Read(key))(t), nil)

	unlock := Must(store.Lock(key, false))(t)
	defer unlock()
	Is(t, Err(store.Lock(key, false)), record.ErrBusy)
}
