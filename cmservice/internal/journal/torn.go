package journal

import (
	"bytes"
	"hash/crc32"
)

// smallestPage divides the offset at which a kill or a full disk cuts a write short.
const smallestPage = 4 << 10

// largestMappedBatch is the most that earlier releases copied into a mapping of the file, length last.
const largestMappedBatch = 4 << 10

func trimZeros(b []byte) []byte { return bytes.TrimRight(b, "\x00") }

// isTornEnd reports whether what follows the last whole batch, from an offset on, is what
// an interrupted append leaves. Nobody has heard of such a batch, so nothing is lost with it.
func isTornEnd(rest []byte, offset int64) bool {
	written := len(trimZeros(rest))
	if written == 0 || len(rest) < batchHeader {
		return true
	}
	if hasWholeBatch(rest[1:], written) || hasWrongLength(rest) {
		return false
	}
	length := int(le.Uint32(rest))
	if length == 0 {
		return written <= largestMappedBatch
	}
	end := batchHeader + length
	if end > len(rest) {
		return true
	}
	lastPage := (offset + int64(end) - 1) / smallestPage * smallestPage
	return offset+int64(written) <= lastPage
}

// hasWholeBatch looks for one that starts in the first bytes of b.
func hasWholeBatch(b []byte, first int) bool {
	// Noise could otherwise take time in proportion to the square of its size. So much of it is damage anyway.
	budget := 1 << 30
	for at := 0; at < first && at+batchHeader+entryHeader <= len(b); at++ {
		length, body := int(le.Uint32(b[at:])), b[at+batchHeader:]
		if length > len(body) || entrySize(body[:length]) == 0 {
			continue
		}
		budget -= length
		if budget < 0 || crc32.Checksum(body[:length], castagnoli()) == le.Uint32(b[at+4:]) {
			return true
		}
	}
	return false
}

// hasWrongLength reports a batch whose checksum fits its entries, though its length does not.
// A length of zero is not wrong, but yet to be stored.
func hasWrongLength(batch []byte) bool {
	if le.Uint32(batch) == 0 {
		return false
	}
	var sum uint32
	body := batch[batchHeader:]
	for size := entrySize(body); size > 0; size = entrySize(body) {
		sum = crc32.Update(sum, castagnoli(), body[:size])
		if sum == le.Uint32(batch[4:]) {
			return true
		}
		body = body[size:]
	}
	return false
}

// entrySize is zero unless b starts with a whole entry.
func entrySize(b []byte) int {
	if len(b) < entryHeader || b[0] == 0 || Kind(b[0]) >= numKinds {
		return 0
	}
	size := entryHeader + max(int(le.Uint32(b[entryHeader-4:]))-1, 0)
	if size > len(b) {
		return 0
	}
	return size
}
