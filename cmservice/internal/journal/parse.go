package journal

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"slices"
)

const (
	magic      = "rdma-cm journal\n"
	bootIDSize = 36
	headerSize = len(magic) + 4 + bootIDSize
	// lastShared is the last version in which one log held every pod, by its namespace's inode.
	lastShared = 2
)

func header(bootID string) []byte {
	b := append(le.AppendUint32([]byte(magic), Version), make([]byte, bootIDSize)...)
	copy(b[headerSize-bootIDSize:], bootID)
	return b
}

// content is what a log holds.
type content struct {
	version uint32
	// pods has a shared log's records by inode, and a pod's own under zero.
	pods map[uint32]*Records
	// bootID is the header's, and empty if there is none.
	bootID string
	// valid is where the last good batch ends. It is zero if the log is to start afresh.
	valid int64
	// damage says what was discarded, other than the torn end that a kill leaves.
	damage error
}

// of never returns nil.
func (c *content) of(pod uint32) *Records {
	if c.pods[pod] == nil {
		c.pods[pod] = new(Records)
	}
	return c.pods[pod]
}

// parse reads a log of the given size; of a later version, only the number. It reads and does not map, since a hole in a
// mapping faults on a full tmpfs. Damage in a batch costs only what comes after it.
func parse(file io.ReaderAt, size int64) (*content, error) {
	c := &content{version: Version, pods: map[uint32]*Records{}}
	// A kill can leave less than a header, and nothing is lost with that.
	if size < int64(headerSize) {
		return c, nil
	}
	r, head := bufio.NewReaderSize(io.NewSectionReader(file, 0, size), int(min(size, 64<<10))), make([]byte, headerSize)
	if _, err := io.ReadFull(r, head); err != nil {
		return nil, err
	}
	if string(head[:len(magic)]) != magic {
		return c, c.noteDamageUnlessZeros(file, size)
	}
	c.version, c.valid = le.Uint32(head[len(magic):]), int64(headerSize)
	if c.version > Version {
		return c, nil
	}
	if c.version == 0 {
		c.valid, c.damage = 0, errHeader
		return c, nil
	}
	c.bootID = string(bytes.TrimRight(head[headerSize-bootIDSize:], "\x00"))
	if err := c.readBatches(r, size); err != nil {
		return nil, err
	}
	rest, err := readFrom(file, c.valid, size)
	if err == nil && !isTornEnd(rest, c.valid) {
		c.damage = fmt.Errorf("it is damaged at byte %d, and the changes from there on are lost", c.valid)
	}
	return c, err
}

var errHeader = errors.New("its header is damaged, and all that it held is lost")

// noteDamageUnlessZeros is for a file without a header. A power cut can leave only zeros,
// and undoes all that they described.
func (c *content) noteDamageUnlessZeros(file io.ReaderAt, size int64) error {
	all, err := readFrom(file, 0, size)
	if len(trimZeros(all)) > 0 {
		c.damage = errHeader
	}
	return err
}

func readFrom(file io.ReaderAt, from, size int64) ([]byte, error) {
	return io.ReadAll(io.NewSectionReader(file, from, size-from))
}

// readBatches stops at the first batch that is not whole.
func (c *content) readBatches(r *bufio.Reader, size int64) error {
	var head [batchHeader]byte
	var body []byte
	for size-c.valid >= batchHeader {
		if _, err := io.ReadFull(r, head[:]); err != nil {
			return err
		}
		length := int64(le.Uint32(head[:]))
		if length == 0 || length > size-c.valid-batchHeader {
			return nil
		}
		body = slices.Grow(body[:0], int(length))[:length]
		if _, err := io.ReadFull(r, body); err != nil {
			return err
		}
		if crc32.Checksum(body, castagnoli()) != le.Uint32(head[4:]) {
			return nil
		}
		c.apply(body)
		c.valid += batchHeader + length
	}
	return nil
}

func (c *content) apply(body []byte) {
	const podSize = 4
	for len(body) > podSize {
		var pod uint32
		if c.version <= lastShared {
			pod, body = le.Uint32(body), body[podSize:]
		}
		body = c.of(pod).applyEntry(body)
	}
}
