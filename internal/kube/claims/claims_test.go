package claims

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// Attaching is tested with the real plugin and NRI's own runtime side, in test/system.

func TestStoredVersion1(t *testing.T) {
	m := New(Config{Dir: "testdata"})
	Equal(t, "the damage", len(m.Damaged()), 0)
	claim := m.List()[0]
	Equal(t, "the holder", claim.Holder, "pod-uid")
	Equal(t, "the address", claim.Devices[0].Interface.Addresses[0].String(), "192.0.2.2/24")
	Equal(t, "the network", m.NetworkOf("sandbox", "rdma0"), nodeapi.NetworkName("default/rdma"))
}

func TestFilesThatCannotBeRead(t *testing.T) {
	dir := t.TempDir()
	OK(t, errors.Join(os.WriteFile(dir+"/newer.json", []byte(`{"version": 2, "devices": 7}`), 0o600), os.WriteFile(dir+"/torn.json", nil, 0o600)))
	m := New(Config{Dir: dir})
	Equal(t, "the damage", len(m.Damaged()), 2)
	Fails(t, m.Prepare(t.Context(), nodeapi.Claim{UID: "newer", Devices: []nodeapi.ClaimedDevice{{}}}, nil), "newer release")
	Fails(t, m.Release(t.Context(), "newer"), "newer release")
	OK(t, m.Release(t.Context(), "torn"))
	Equal(t, "the files", Must(filepath.Glob(dir+"/*"))(t), []string{dir + "/newer.json"})
}

func FuzzStored(f *testing.F) {
	f.Add(Must(os.ReadFile("testdata/version-1.json"))(f))
	f.Fuzz(func(t *testing.T, b []byte) {
		if s, err := parseStored(b); err == nil && s.isAttached() && (len(s.IfNames) != len(s.Devices) || len(s.Configs) != len(s.Devices)) {
			t.Errorf("%q has a device without its interface or config", b)
		}
	})
}

func FuzzNetworks(f *testing.F) {
	f.Add([]byte(`[{"name": "a/b", "namespaces": ["a"], "pool": "a/c", "config": {"name": "b", "type": "rdma-cm-plugin"}}]`))
	f.Add([]byte(`[{"name": "a/b", "config": {"name": "b", "plugins": [{"type": "rdma-cm-plugin"}, {"type": "sbr"}]}}]`))
	f.Fuzz(func(t *testing.T, b []byte) {
		networks, _ := parseNetworks(b)
		for _, n := range networks {
			Contains(t, string(Must(pluginsOf(n.Config, "0000:3b:00.4"))(t).Plugins[0].Bytes), `"deviceID":"0000:3b:00.4"`)
		}
	})
}
