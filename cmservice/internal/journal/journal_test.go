package journal

import (
	"encoding/hex"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func open(t *testing.T, dir, boot string) (j *Journal, held map[uint64]string, note string) {
	held = map[uint64]string{}
	j = Must(Open(dir, boot, func(_ *Journal, c *Content) error {
		for _, records := range c.Pods {
			for n, record := range records[Endpoint] {
				held[n] = string(record)
			}
		}
		note = c.Note
		return nil
	}))(t)
	return j, held, note
}

func key(n uint64) Key { return Key{1, Endpoint, n} }

// Cut at any byte, the log opens as it was after some whole batch, and goes on from there.
func TestTornTail(t *testing.T) {
	dir := t.TempDir()
	j, _, _ := open(t, dir, "boot")
	states, ends := []map[uint64]string{{}, {1: "one", 2: ""}, {2: "two"}}, []int64{0}
	j.Put(key(1), []byte("one"))
	j.Put(key(2), []byte{})
	j.Commit()
	ends = append(ends, j.Size())
	j.Delete(key(1))
	j.Put(key(2), []byte("two"))
	j.Commit()
	ends = append(ends, j.Size())
	Is(t, Err(Open(dir, "boot", nil)), ErrLocked)
	j.Close()
	whole := Must(os.ReadFile(dir + "/journal"))(t)[:ends[2]]
	for cut := range 2 * (len(whole) + 1) {
		// A write that is cut short ends the file, and a copy into the mapping leaves zeros.
		size, zeros := cut/2, cut%2*len(whole)
		OK(t, os.WriteFile(dir+"/journal", slices.Concat(whole[:size], make([]byte, zeros)), 0o600))
		for zeros > 0 && size < len(whole) && whole[size] == 0 {
			size++
		}
		batches, _ := slices.BinarySearch(ends, int64(size)+1)
		j, held, _ := open(t, dir, "boot")
		Equal(t, fmt.Sprint("cut at ", size), held, states[batches-1])
		j.Put(key(3), []byte("three"))
		j.Commit()
		j.Close()
		j, held, note := open(t, dir, "boot")
		Equal(t, "after the repair", held[3]+note, "three")
		j.Close()
	}

	whole[len(whole)-1]++
	Equal(t, "after damage", len(Must(Parse(whole, "boot"))(t).Pods[1][Endpoint]), 2)
	Contains(t, Must(Parse(whole, "another boot"))(t).Note, "reboot")
	whole[len(magic)]++
	Fails(t, Err(Parse(whole, "boot")), "version 3")
}

// Small batches and large ones take different ways into the file, and cross its windows.
func TestBatchesOfAnySize(t *testing.T) {
	dir, random, want := t.TempDir(), rand.New(rand.NewPCG(1, 1)), map[uint64]string{}
	for range 3 {
		j, held, note := open(t, dir, "boot")
		Equal(t, "the note", note, "")
		Equal(t, "the records", held, want)
		for end := j.Size() + 2*windowSize; j.Size() < end; j.Commit() {
			n := uint64(len(want))
			want[n] = strings.Repeat(string(rune('a'+n%26)), random.IntN(smallBatch*3/2))
			j.Put(key(n), []byte(want[n]))
		}
		j.Close()
	}
}

func TestRewriteKeepsWhatChangesMeanwhile(t *testing.T) {
	dir := t.TempDir()
	j, _, _ := open(t, dir, "boot")
	for !j.Bloated() {
		j.Put(key(1), make([]byte, 1<<20))
		j.Commit()
	}
	j.BeginRewrite()
	j.Put(key(1), []byte("copied"))
	j.Put(key(2), []byte("copied"))
	j.CommitCopy()
	j.CommitCopy() // an empty batch would read as the end
	j.Delete(key(1))
	j.Commit()
	j.FinishRewrite()
	Equal(t, "it is small again", j.Size() < 200, true)
	j.Close()
	j, held, _ := open(t, dir, "boot")
	defer j.Close()
	Equal(t, "the records", held, map[uint64]string{2: "copied"})
}

func FuzzParse(f *testing.F) {
	j := Journal{bootID: "boot", batch: make([]byte, batchHeader)}
	j.Put(key(1), []byte("one"))
	f.Add(j.batch[batchHeader:], []byte{})
	f.Fuzz(func(t *testing.T, entries, tail []byte) {
		j.batch = append(append(make([]byte, batchHeader), entries...), 0)
		good := append(j.header(), j.seal()...)
		if c := Must(Parse(append(good, tail...), "boot"))(t); c.valid < len(good) {
			t.Errorf("only %d of %d good bytes were read", c.valid, len(good))
		}
	})
}

// This is a log as version 1 wrote it, and must never be edited.
const version1 = "72646d612d636d206a6f75726e616c0a01000000626f6f74" + "0000000000000000000000000000000000000000000000000000000000000000" +
	"140000003e8514f101000000010100000000000000040000006f6e65"

func TestVersion1OpensWhole(t *testing.T) {
	dir := t.TempDir()
	OK(t, os.WriteFile(dir+"/journal", Must(hex.DecodeString(version1))(t), 0o600))
	for range 2 {
		j, held, note := open(t, dir, "boot")
		Equal(t, "the records", fmt.Sprint(held, note), "map[1:one]")
		j.Close()
		// An older agent would skip the new kinds of record, so it must refuse the log.
		Equal(t, "the version", Must(os.ReadFile(dir + "/journal"))(t)[len(magic)], Version)
	}
}
