package journal

import (
	"bytes"
	"fmt"
	"hash/crc32"
)

// Content is what a log holds.
type Content struct {
	// Pods has each pod's records, by kind.
	Pods map[uint32]*Records
	// Note says what was discarded, if anything was.
	Note string

	valid int
	live  int64
}

// Records maps, for each kind, a key's number to its record.
type Records [numKinds]map[uint64][]byte

// Parse reads a log. Damage costs only what comes after it; a log from a later
// release is an error, so that it is not overwritten.
func Parse(data []byte, bootID string) (*Content, error) {
	c := &Content{Pods: map[uint32]*Records{}}
	if len(data) == 0 {
		return c, nil
	}
	if len(data) < headerSize || string(data[:len(magic)]) != magic {
		c.Note = "its header is damaged, so all of it was discarded"
		return c, nil
	}
	if string(bytes.TrimRight(data[headerSize-bootIDSize:headerSize], "\x00")) != bootID {
		c.Note = "it is from before a reboot, so all of it was discarded"
		return c, nil
	}
	if v := le.Uint32(data[len(magic):]); v < 1 || v > Version {
		return nil, fmt.Errorf("it has version %d, and this release reads 1 to %d: run the newer agent, or delete the file and lose the node's connections", v, Version)
	}
	for c.valid = headerSize; c.valid < len(data); {
		rest := data[c.valid:]
		if len(rest) < batchHeader || le.Uint32(rest) == 0 || int64(le.Uint32(rest)) > int64(len(rest)-batchHeader) {
			break
		}
		body := rest[batchHeader : batchHeader+int(le.Uint32(rest))]
		if crc32.Checksum(body, castagnoli()) != le.Uint32(rest[4:]) {
			break
		}
		c.apply(body)
		c.valid += batchHeader + len(body)
	}
	if torn := len(bytes.TrimRight(data[c.valid:], "\x00")); torn > 0 {
		c.Note = fmt.Sprintf("its last %d bytes are torn or damaged, and were discarded", torn)
	}
	for _, records := range c.Pods {
		for _, table := range records {
			for _, record := range table {
				c.live += int64(keySize + 4 + len(record))
			}
		}
	}
	return c, nil
}

func (c *Content) apply(b []byte) {
	for len(b) >= keySize+4 {
		pod, kind, n, length := le.Uint32(b), Kind(b[4]), le.Uint64(b[5:]), int(le.Uint32(b[keySize:]))
		b = b[keySize+4:]
		if length-1 > len(b) || kind >= numKinds {
			return
		}
		records := c.Pods[pod]
		if records == nil {
			records = new(Records)
			c.Pods[pod] = records
		}
		if length == 0 {
			delete(records[kind], n)
			continue
		}
		if records[kind] == nil {
			records[kind] = map[uint64][]byte{}
		}
		records[kind][n], b = b[:length-1:length-1], b[length-1:]
	}
}
