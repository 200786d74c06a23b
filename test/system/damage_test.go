package system

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/record"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/testnet"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// doctor returns the findings, whatever the exit status.
func doctor(n *testnet.Node) string {
	out, _ := testnet.Output(n.NS, exec.Command(Binary(), "doctor", "--socket", string(n.Agent)))
	return out
}

func journalOf(p *testnet.Pod) string {
	return filepath.Join(p.Node.StateDir(), "journals", fmt.Sprint(p.NS.ID()))
}

func recordOf(t *testing.T, p *testnet.Pod) string {
	for _, path := range Must(filepath.Glob(filepath.Join(p.Node.StateDir(), "attachments", "*.json")))(t) {
		if strings.Contains(string(Must(os.ReadFile(path))(t)), fmt.Sprintf(`"containerID":%q`, p.Name)) {
			return path
		}
	}
	t.Fatal("the pod has no record")
	return ""
}

func edit(t *testing.T, path string, change func([]byte) []byte) {
	OK(t, os.WriteFile(path, change(Must(os.ReadFile(path))(t)), 0o600))
}

func TestDamagedRecordCostsOnlyItsPod(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]func([]byte) []byte{
		"cut short": func(b []byte) []byte { return b[:len(b)/2] },
		"noise":     func([]byte) []byte { return []byte("\x00\x1b[2J") },
	} {
		t.Run(name, func(t *testing.T) {
			p := newPair(t)
			near, _ := p.connect(t)
			n := p.a.Node
			bad := Must(n.AddPod("bad", tenant, "192.0.2.3/24"))(t)
			path := recordOf(t, bad)
			n.Stop(syscall.SIGKILL)
			edit(t, path, damage)
			OK(t, n.Start())
			Contains(t, doctor(n), "attachment record "+path+" cannot be used")

			other := Must(n.AddPod("other", tenant))(t)
			Must(other.CNI("DEL", "eth0", `"resourceName": "example.com/vf"`))(t)
			Must(other.CNI("GC", "net1", bridged+`, "cni.dev/valid-attachments": [{"containerID": "a", "ifname": "net1"}]`))(t)
			OK(t, near.Disconnect(Context(t)))
			Must(bad.CNI("DEL", "net1", bridged))(t)
			Equal(t, "what is left, of the one healthy pod", leftovers(t, bad), "1 records, 4 node links, 1 pod links")
		})
	}
}

// eachBatch gives the entries of each batch of a journal.
func eachBatch(journal []byte, visit func(entries [][]byte)) {
	const header, batchHeader, entryHeader = 56, 8, 13
	for rest := journal[header:]; len(rest) >= batchHeader && binary.LittleEndian.Uint32(rest) > 0; {
		end := batchHeader + int(binary.LittleEndian.Uint32(rest))
		var entries [][]byte
		for body := rest[batchHeader:end]; len(body) > 0; {
			size := entryHeader + max(int(binary.LittleEndian.Uint32(body[9:]))-1, 0)
			entries, body = append(entries, body[:size]), body[size:]
		}
		visit(entries)
		rest = rest[end:]
	}
}

func appendBatch(journal, body []byte) []byte {
	journal = binary.LittleEndian.AppendUint32(journal, uint32(len(body)))
	journal = binary.LittleEndian.AppendUint32(journal, crc32.Checksum(body, crc32.MakeTable(crc32.Castagnoli)))
	return append(journal, body...)
}

func TestDamagedJournalCostsOnlyItsPod(t *testing.T) {
	t.Parallel()
	for want, damage := range map[string]func([]byte) []byte{
		"header is damaged": func(b []byte) []byte { return append([]byte("x"), b[1:]...) },
		"is damaged":        func(b []byte) []byte { return slices.Concat(b[:70], []byte{^b[70]}, b[71:]) },
		"endpoint 9": func(b []byte) []byte {
			out := slices.Clone(b[:56])
			eachBatch(b, func(entries [][]byte) { out = appendBatch(out, slices.Concat(entries...)) })
			return appendBatch(out, []byte{1, 9, 0, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0xff})
		},
	} {
		t.Run(want, func(t *testing.T) {
			p := newPair(t)
			near, _ := p.connect(t)
			n := p.a.Node
			bad := Must(n.AddPod("bad", tenant, "192.0.2.3/24"))(t)
			Serve(t, p.cb, ":1")
			lost := Must(dial(t, Client(t, bad), ipB+":1"))(t)
			n.Stop(syscall.SIGKILL)
			edit(t, journalOf(bad), damage)
			damaged := Must(os.ReadFile(journalOf(bad)))(t)
			OK(t, n.Start())
			report := doctor(n)
			Contains(t, report, "pod default/bad: journal "+journalOf(bad), want, "it is kept as ")
			kept := regexp.MustCompile(`it is kept as (\S+)`).FindStringSubmatch(report)[1]
			Equal(t, "whether the file is kept whole", bytes.Equal(Must(os.ReadFile(kept))(t), damaged), true)
			ended(t, lost, cm.ErrStaleHandle)
			OK(t, near.Disconnect(Context(t)))
			Must(dial(t, Client(t, bad), ipB+":1"))(t)
		})
	}
}

// asReleased turns a pod's state into what the first release would have stored, in
// its one journal. Package journal has a file that that release really wrote.
func asReleased(t *testing.T, p *testnet.Pod) {
	const scopeKind = 10
	own := Must(os.ReadFile(journalOf(p)))(t)
	shared := slices.Concat(own[:16], []byte{1}, own[17:56])
	eachBatch(own, func(entries [][]byte) {
		var body []byte
		for _, entry := range entries {
			if entry[0] != scopeKind {
				body = append(binary.LittleEndian.AppendUint32(body, uint32(p.NS.ID())), entry...)
			}
		}
		if len(body) > 0 {
			shared = appendBatch(shared, body)
		}
	})
	OK(t, os.WriteFile(filepath.Join(p.Node.StateDir(), "journal"), shared, 0o600))
	OK(t, os.Remove(journalOf(p)))
	edit(t, recordOf(t, p), func(b []byte) []byte { return regexp.MustCompile(`"nonce":"\w+",`).ReplaceAll(b, nil) })
}

func TestSharedJournalIsTakenOver(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	near, _ := p.connect(t)
	n := p.a.Node
	n.Stop(syscall.SIGKILL)
	asReleased(t, p.a)
	for range 2 {
		OK(t, n.Start())
		Equal(t, "the connections", len(EstablishedConns(t, n)), 1)
		Equal(t, "the size of the shared journal", Must(os.Stat(filepath.Join(n.StateDir(), "journal")))(t).Size(), 56)
		n.Stop(syscall.SIGKILL)
	}
	OK(t, n.Start())
	OK(t, near.Disconnect(Context(t)))
}

// The second pod has the first one's namespace, and so its inode, and its container ID too.
func TestNewPodSeesNothingOfADeletedOne(t *testing.T) {
	t.Parallel()
	for name, prepare := range map[string]func(*testing.T, *testnet.Pod){"own journal": func(*testing.T, *testnet.Pod) {}, "shared journal": asReleased} {
		t.Run(name, func(t *testing.T) {
			p := newPair(t)
			near, _ := p.connect(t)
			n := p.a.Node
			n.Stop(syscall.SIGKILL)
			prepare(t, p.a)
			Must(p.a.CNI("DEL", "net1", bridged))(t)
			Is(t, Err(p.a.Client()), client.ErrNoAgent)
			add := Start(t, n.NS, p.a.CNICommand("ADD", "net1", n.Config(bridged+", "+tenant)))
			Eventually(t, "ADD waits for the agent", func() bool {
				records, _ := record.Store(n.StateDir()).All()
				return len(records) == 1 && records[0].Served
			})
			OK(t, n.Start())
			add.Wait(t)
			ended(t, near, cm.ErrStaleHandle)
			Equal(t, "the failures", len(Get[[]nodeapi.Failure](t, n, "why", "")), 0)
			Fails(t, Err(p.a.Run(Context(t), "describe", idOf(near))), "no connection has ID")
		})
	}
}

// pairOnTmpfs gives the first node a small state directory of its own.
func pairOnTmpfs(t *testing.T) (p *pair, state string) {
	p = &pair{cluster: Cluster(t)}
	state = filepath.Join(p.cluster.Dir, "node-1")
	OK(t, errors.Join(os.Mkdir(state, 0o700), unix.Mount("tmpfs", state, "tmpfs", 0, "size=1m")))
	t.Cleanup(func() { _ = unix.Unmount(state, unix.MNT_DETACH) })
	p.a = Must(Node(t, p.cluster, "node-1").AddPod("a", tenant, ipA+"/24"))(t)
	p.b = Must(Node(t, p.cluster, "node-2").AddPod("b", tenant, ipB+"/24"))(t)
	p.ca, p.cb = Client(t, p.a), Client(t, p.b)
	return p, state
}

func TestUnwritableStateDirectory(t *testing.T) {
	t.Parallel()
	for want, spoil := range map[string]func(state string) error{
		"is read-only": func(state string) error { return unix.Mount("", state, "", unix.MS_REMOUNT|unix.MS_RDONLY, "") },
		"is full": func(state string) error {
			if err := os.WriteFile(state+"/ballast", make([]byte, 1<<20), 0o600); !errors.Is(err, unix.ENOSPC) {
				return fmt.Errorf("the disk is not full: %w", err)
			}
			return nil
		},
	} {
		t.Run(want, func(t *testing.T) {
			p, state := pairOnTmpfs(t)
			near, _ := p.connect(t)
			n := p.a.Node
			n.Stop(syscall.SIGKILL)
			OK(t, spoil(state))
			OK(t, n.Start())
			OK(t, near.Disconnect(Context(t)))
			Contains(t, doctor(n), want)
			late := Must(n.NewPod("late"))(t)
			out, err := late.CNI("ADD", "net1", bridged)
			cniCode(t, out, err, 5, want)
			out, err = late.CNI("STATUS", "net1", bridged)
			cniCode(t, out, err, 50, want)
			Must(p.a.CNI("DEL", "net1", bridged))(t)
			Contains(t, leftovers(t, p.a), "3 node links, 1 pod links")
		})
	}
}

func TestSTATUSFailsOnAFullNode(t *testing.T) {
	t.Parallel()
	p := Must(Node(t, Cluster(t), "node", "--max-pods", "1").AddPod("a", ""))(t)
	out, err := p.CNI("STATUS", "net1", bridged)
	cniCode(t, out, err, 50, "max-pods")
}
