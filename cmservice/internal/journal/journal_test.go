package journal

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func lock(t *testing.T) *Dir {
	d := Must(Lock(t.TempDir(), "boot"))(t)
	t.Cleanup(d.Unlock)
	return d
}

func endpoints(r *Records) map[uint64]string {
	held := map[uint64]string{}
	for n, record := range r[Endpoint] {
		held[n] = string(record)
	}
	return held
}

func load(t *testing.T, d *Dir) (*Journal, map[uint64]string) {
	j := d.Journal(1)
	saved := Must(j.Read(anyPod))(t)
	OK(t, saved.Damage)
	j.Resume(saved)
	return j, endpoints(saved.Records)
}

func anyPod(*Records) bool { return true }

// batchOf has the record "-" stand for a deletion.
func batchOf(changes map[uint64]string) *Batch {
	var b Batch
	for n, record := range changes {
		if record == "-" {
			b.Store(Endpoint, n, nil)
		} else {
			b.Store(Endpoint, n, []byte(record))
		}
	}
	return &b
}

// Cut at any byte, the log opens as it was after some whole batch, and goes on from there.
func TestTornTail(t *testing.T) {
	d := lock(t)
	Is(t, Err(Lock(d.path, "boot")), ErrLocked)
	j, _ := load(t, d)
	states, ends := []map[uint64]string{{}, {1: "one", 2: ""}, {2: "two"}}, []int64{0}
	for _, changes := range []map[uint64]string{states[1], {1: "-", 2: "two"}} {
		j.Commit(batchOf(changes))
		ends = append(ends, j.Size())
	}
	j.Close()
	whole := Must(os.ReadFile(j.path))(t)[:ends[2]]
	for cut := range 2 * (len(whole) + 1) {
		size, isCopy := cut/2, cut%2 == 1
		batches, _ := slices.BinarySearch(ends, int64(size)+1)
		// A write that is cut short ends the file. An earlier release's copy into a mapping leaves zeros, and no length.
		left := slices.Clone(whole[:size])
		if isCopy && size >= headerSize {
			left = append(left, make([]byte, len(whole))...)
			clear(left[max(ends[batches-1], int64(headerSize)):][:4])
		}
		OK(t, os.WriteFile(j.path, left, 0o600))
		j, held := load(t, d)
		Equal(t, fmt.Sprint("cut at ", size), held, states[batches-1])
		j.Commit(batchOf(map[uint64]string{3: "three"}))
		j.Close()
		j, held = load(t, d)
		Equal(t, "after the repair", held[3], "three")
		j.Close()
	}
}

// written is a log of 100 batches, the last of them large, and the zeros that an earlier release has left after them.
func written(t *testing.T, d *Dir) (j *Journal, file []byte) {
	j, _ = load(t, d)
	for n := range uint64(99) {
		j.Commit(batchOf(map[uint64]string{n: strings.Repeat("x", int(n))}))
	}
	j.Commit(batchOf(map[uint64]string{99: strings.Repeat("y", 3*smallestPage)}))
	j.Close()
	return j, append(Must(os.ReadFile(j.path))(t), make([]byte, smallestPage)...)
}

func TestEveryFlippedBitIsTold(t *testing.T) {
	j, file := written(t, lock(t))
	random := rand.New(rand.NewPCG(1, 1))
	for at := range int(j.Size()) - 2*smallestPage {
		damaged := slices.Clone(file)
		damaged[at] ^= 1 << random.IntN(8)
		c := Must(parse(bytes.NewReader(damaged), int64(len(damaged))))(t)
		if c.damage == nil && c.version == Version && c.bootID == "boot" {
			t.Fatalf("damage at byte %d of %d went unnoticed", at, j.Size())
		}
	}
}

func TestZerosAreToldUnlessTheyEndTheLog(t *testing.T) {
	j, file := written(t, lock(t))
	for at := 0; at < int(j.Size())-2*smallestPage; at += 7 {
		damaged := slices.Clone(file)
		clear(damaged[at:][:smallestPage])
		c := Must(parse(bytes.NewReader(damaged), int64(len(damaged))))(t)
		Equal(t, fmt.Sprint("zeros at ", at, " are damage"), c.damage != nil, true)
	}
	// A write over those zeros stops at the end of a page.
	clear(file[j.Size()/smallestPage*smallestPage:])
	OK(t, Must(parse(bytes.NewReader(file), int64(len(file))))(t).damage)
}

func TestDamagedLogIsKept(t *testing.T) {
	d := lock(t)
	j, damaged := written(t, d)
	damaged[headerSize-1]++
	OK(t, os.WriteFile(j.path, damaged, 0o600))
	saved := Must(j.Read(anyPod))(t)
	Equal(t, "the records, which a wrong boot ID does not cost", len(endpoints(saved.Records)), 100)
	Fails(t, j.KeepDamaged(saved.Damage), "boot ID", j.path+damagedSuffix)
	j.Replace(slices.Values([]*Batch{batchOf(map[uint64]string{1: "one"})}))
	j.Close()
	Equal(t, "what was kept", Must(os.ReadFile(j.path+damagedSuffix))(t), damaged)
	d.KeepOnly([]Name{1})
	j, held := load(t, d)
	j.Close()
	Equal(t, "the records", held, map[uint64]string{1: "one"})
	d.KeepOnly([]Name{2})
	Equal(t, "the files left", len(Must(os.ReadDir(d.folder()))(t)), 0)
}

func TestLaterLogIsLeft(t *testing.T) {
	d := lock(t)
	j, later := written(t, d)
	later[len(magic)]++
	OK(t, os.WriteFile(j.path, later, 0o600))
	OK(t, os.WriteFile(d.sharedPath(), later, 0o600))
	Is(t, Err(j.Read(anyPod)), stored.ErrNewer)
	Is(t, Err(d.ReadShared()), stored.ErrNewer)
	Is(t, d.CheckVersion(1), stored.ErrNewer)
	d.KeepOnly(nil)
	Equal(t, "the file", Must(os.ReadFile(j.path))(t), later)
}

func TestAnotherBootsLogIsNoDamage(t *testing.T) {
	d := lock(t)
	j, file := written(t, d)
	file[headerSize+batchHeader]++
	OK(t, os.WriteFile(j.path, file, 0o600))
	d.bootID = "another boot"
	saved := Must(d.Journal(1).Read(func(*Records) bool { return false }))(t)
	Equal(t, "what was saved", saved, Saved{Records: new(Records)})
}

func TestBatchesOfAnySize(t *testing.T) {
	d, random, want := lock(t), rand.New(rand.NewPCG(1, 1)), map[uint64]string{}
	for range 3 {
		j, held := load(t, d)
		Equal(t, "the records", held, want)
		for end := j.Size() + 128*smallestPage; j.Size() < end; {
			n := uint64(len(want))
			want[n] = strings.Repeat(string(rune('a'+n%26)), random.IntN(smallestPage*3/2))
			j.Commit(batchOf(map[uint64]string{n: want[n]}))
		}
		j.Close()
	}
}

func TestRewriteKeepsWhatChangesMeanwhile(t *testing.T) {
	d := lock(t)
	j, _ := load(t, d)
	for !j.Bloated() {
		j.Commit(batchOf(map[uint64]string{1: strings.Repeat("x", 1<<20)}))
	}
	j.BeginRewrite()
	j.CommitCopy(batchOf(map[uint64]string{1: "copied", 2: "copied"}))
	j.CommitCopy(&Batch{}) // an empty batch would read as the end
	j.Commit(batchOf(map[uint64]string{1: "-"}))
	j.FinishRewrite()
	Equal(t, "it is small again", j.Size() < 200, true)
	j.Close()
	j, held := load(t, d)
	defer j.Close()
	Equal(t, "the records", held, map[uint64]string{2: "copied"})
}

func FuzzParse(f *testing.F) {
	f.Add(batchOf(map[uint64]string{1: "one"}).bytes[batchHeader:], []byte{}, false)
	f.Fuzz(func(t *testing.T, entries, tail []byte, shared bool) {
		batch := Batch{slices.Concat(make([]byte, batchHeader), entries, []byte{0})}
		good := append(header("boot"), batch.Bytes()...)
		if shared {
			good[len(magic)] = lastShared
		}
		all := slices.Concat(good, tail)
		if c := Must(parse(bytes.NewReader(all), int64(len(all))))(t); c.valid < int64(len(good)) {
			t.Errorf("only %d of %d good bytes were read", c.valid, len(good))
		}
	})
}

// This is a log as version 1 wrote it, and must never be edited.
const version1 = "72646d612d636d206a6f75726e616c0a01000000626f6f74" + "0000000000000000000000000000000000000000000000000000000000000000" +
	"140000003e8514f101000000010100000000000000040000006f6e65"

func TestSharedLogOpensWhole(t *testing.T) {
	for version := byte(1); version <= lastShared; version++ {
		d, log := lock(t), Must(hex.DecodeString(version1))(t)
		log[len(magic)] = version
		path := filepath.Join(d.path, "journal")
		OK(t, os.WriteFile(path, log, 0o600))
		Equal(t, "the records", endpoints(Must(d.ReadShared())(t).Pods[1]), map[uint64]string{1: "one"})
		OK(t, d.RetireShared())
		Equal(t, "the pods afterwards", len(Must(d.ReadShared())(t).Pods), 0)
		Equal(t, "the version, which an earlier agent refuses", Must(os.ReadFile(path))(t)[len(magic)], Version)
	}
}
