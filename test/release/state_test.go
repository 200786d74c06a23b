package release

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"io/fs"
	"maps"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// Each folder testdata/state/COMMIT has a state directory as that release wrote it, and a manifest. Neither may be edited.

// manifest says where a state directory was written, and what the release's agent said that it held.
type manifest struct {
	// Places has what differs from one run to the next: the boot ID, folders, and the pods' namespaces.
	Places map[string]string
	// EventSockets were bound in each pod, and show that its programs lived.
	EventSockets map[string][]string
	Holdings     []string
	Failures     []string
}

// scene is a node with two pods. The second has two interfaces in one subnet.
type scene struct {
	node   *testnet.Node
	a, b   *testnet.Pod
	policy string
}

func network(last int) string {
	return fmt.Sprintf(`%s, %s, "mac": "02:00:00:00:00:0%d", "ipam": {"type": "static", "addresses": [{"address": "192.0.2.%[3]d/24"}]}`,
		bridged, tenant, last)
}

func newScene(t *testing.T, binary string) *scene {
	Need(t, "/usr/lib/cni/static")
	c := Cluster(t)
	c.Binary = binary
	s := &scene{policy: filepath.Join(c.Dir, "policy.yaml")}
	OK(t, os.WriteFile(s.policy, []byte("rules: [{action: deny, ports: [667]}]\n"), 0o600))
	s.node = Node(t, c, "node", "--policy", s.policy)
	s.a, s.b = Must(s.node.NewPod("a"))(t), Must(s.node.NewPod("b"))(t)
	// Link-local addresses would come at a time of the kernel's choosing.
	for _, p := range s.pods() {
		Sh(t, p.NS, "echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6")
	}
	Must(s.a.CNI("ADD", "net1", network(1)))(t)
	Must(s.b.CNI("ADD", "net1", network(2)))(t)
	Must(s.b.CNI("ADD", "net2", network(3)))(t)
	return s
}

func (s *scene) pods() []*testnet.Pod { return []*testnet.Pod{s.a, s.b} }

func (s *scene) places() map[string]string {
	places := map[string]string{"boot": record.BootID(), "dir": s.node.Cluster.Dir}
	for _, p := range s.pods() {
		places["path of "+p.Name], places["inode of "+p.Name] = p.Path, fmt.Sprint(p.NS.ID())
	}
	return places
}

func (s *scene) failures(t *testing.T) (reasons []string) {
	for _, f := range Get[[]nodeapi.Failure](t, s.node, "why", "") {
		reasons = append(reasons, f.Reason)
	}
	slices.Sort(reasons)
	return reasons
}

// keepState has a release write its state into testdata.
func keepState(t *testing.T, r Release) {
	const byLibrary = 2
	s := newScene(t, r.Binary())
	listen(t, r.Binary(), s.b)
	hold(t, r, s.a, ipB)
	StartChurn(t, r.Preload(), s.a, s.b, ipB, byLibrary)
	Fails(t, Err(run(s.a, r.Binary(), "ping", ipB, "--port", "667")), "denied")
	Eventually(t, "every connection is established", func() bool { return len(EstablishedConns(t, s.node)) == 2*(1+byLibrary) })
	m := manifest{Places: s.places(), EventSockets: map[string][]string{}, Holdings: slices.Sorted(maps.Keys(holdings(t, s.node)))}
	for _, p := range s.pods() {
		bound := regexp.MustCompile(`@rdma-cm/\w+`).FindAllString(Sh(t, p.NS, "cat /proc/self/net/unix"), -1)
		m.EventSockets[p.Name] = slices.Compact(slices.Sorted(slices.Values(bound)))
	}
	failures := s.failures(t)
	s.node.Stop(syscall.SIGTERM)
	if _, err := os.Stat(s.node.StateDir() + "/evidence"); err == nil {
		m.Failures = failures
	}
	dir := filepath.Join("testdata", "state", string(r))
	OK(t, os.CopyFS(dir+"/files", os.DirFS(s.node.StateDir())))
	OK(t, os.WriteFile(dir+"/manifest.json", Must(json.MarshalIndent(m, "", "\t"))(t), 0o644))
}

// mover rewrites what a stored state says of its places.
func mover(from, to map[string]string) *strings.Replacer {
	var pairs []string
	// One path can be the start of another, so the longer goes first.
	longerFirst := func(a, b string) int { return len(from[b]) - len(from[a]) }
	for _, name := range slices.SortedFunc(maps.Keys(from), longerFirst) {
		pairs = append(pairs, from[name], to[name])
	}
	return strings.NewReplacer(pairs...)
}

// moveSharedJournal rewrites the inode that journal version 1 has before each entry.
func moveSharedJournal(journal []byte, move *strings.Replacer) {
	const header, batchHeader, lengthAt, entryHeader = 56, 8, 13, 17
	le := binary.LittleEndian
	// The file may end in zeros.
	for rest := journal[header:]; len(rest) > 0 && le.Uint32(rest) > 0; {
		body := rest[batchHeader : batchHeader+le.Uint32(rest)]
		for entry := body; len(entry) > 0; entry = entry[entryHeader+max(int(le.Uint32(entry[lengthAt:]))-1, 0):] {
			var inode uint32
			_, _ = fmt.Sscan(move.Replace(fmt.Sprint(le.Uint32(entry))), &inode) // one number has replaced another
			le.PutUint32(entry, inode)
		}
		le.PutUint32(rest[4:], crc32.Checksum(body, crc32.MakeTable(crc32.Castagnoli)))
		rest = rest[batchHeader+len(body):]
	}
}

// install puts a release's state in the place of the scene's own.
func (s *scene) install(t *testing.T, dir string, m *manifest) *strings.Replacer {
	move := mover(m.Places, s.places())
	s.node.Stop(syscall.SIGKILL)
	OK(t, os.RemoveAll(s.node.StateDir()))
	OK(t, fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content := []byte(read(t, dir, path))
		if strings.HasSuffix(path, ".json") {
			content = []byte(move.Replace(string(content)))
		} else {
			content = bytes.Replace(content, []byte(m.Places["boot"]), []byte(record.BootID()), 1)
		}
		if path == "journal" {
			moveSharedJournal(content, move)
		}
		return atomicfile.Write(filepath.Join(s.node.StateDir(), move.Replace(path)), content, 0o600)
	}))
	for _, p := range s.pods() {
		for _, name := range m.EventSockets[p.Name] {
			OK(t, p.NS.Do(func() error {
				socket, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: name})
				t.Cleanup(func() { _ = socket.Close() })
				return err
			}))
		}
	}
	return move
}

func TestStoredStateOpensWhole(t *testing.T) {
	if commit := os.Getenv(keepEnv); commit != "" {
		t.Run("keeping", func(t *testing.T) { keepState(t, Release(commit).Need(t)) })
	}
	dirs := Must(filepath.Glob("testdata/state/*"))(t)
	for _, dir := range dirs {
		t.Run(filepath.Base(dir), func(t *testing.T) { openState(t, dir) })
	}
	Contains(t, strings.Join(dirs, " "), string(FirstRelease), string(LastRelease))
}

func openState(t *testing.T, dir string) {
	var m manifest
	OK(t, json.Unmarshal([]byte(read(t, dir, "manifest.json")), &m))
	s := newScene(t, Binary())
	move := s.install(t, dir+"/files", &m)
	want := facts{}
	for _, fact := range m.Holdings {
		want[move.Replace(fact)] = true
	}
	_, err := os.Stat(dir + "/files/last-good-policy.json")
	hasLastGood := err == nil
	if hasLastGood {
		OK(t, os.WriteFile(s.policy, []byte("rules: ["), 0o600))
	}
	// The second agent reads what the first has made of the release's files.
	for range 2 {
		s.node.Stop(syscall.SIGTERM)
		OK(t, s.node.Start())
		kept(t, want, holdings(t, s.node), "/v1/pods has [].scopes[].pkey = 0x8001", "/v1/listeners has [].process.command = churn")
		Equal(t, "what could not be read", Get[nodeapi.Storage](t, s.node, "storage", ""), nodeapi.Storage{})
		Equal(t, "the failures", s.failures(t), m.Failures)
	}
	Fails(t, Err(run(s.a, Binary(), "ping", ipB, "--port", "666")), "rule 1 of the network's policy")
	Fails(t, Err(run(s.a, Binary(), "ping", ipB, "--port", "667")), "rule 1 of the agent's policy")

	Must(s.a.CNI("DEL", "net1", network(1)))(t)
	Equal(t, "the connections left at the peer", len(EstablishedConns(t, s.node)), 0)
	Must(s.b.CNI("DEL", "net2", network(3)))(t)
	Must(s.b.CNI("DEL", "net1", network(2)))(t)
	Equal(t, "the records left", Must(filepath.Glob(s.node.StateDir()+"/[ar]*/*.json"))(t), nil)
}
