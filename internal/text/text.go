// Package text handles text that others wrote: files as editors save them, and
// strings from pods and peers that must not act on a terminal.
package text

import (
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Safe returns s if it is all printable, and else s with escapes.
func Safe(s string) string {
	if utf8.ValidString(s) && !strings.ContainsFunc(s, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return s
	}
	quoted := strconv.Quote(s)
	return quoted[1 : len(quoted)-1]
}

// MaxFile bounds a configuration file.
const MaxFile = 1 << 20

// ReadFile reads a configuration file as it is.
func ReadFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return ReadAll(f, path)
}

// ReadAll reads a configuration of up to MaxFile bytes. name is for the error.
func ReadAll(r io.Reader, name string) ([]byte, error) {
	b, err := io.ReadAll(io.LimitReader(r, MaxFile+1))
	if len(b) > MaxFile {
		return nil, fmt.Errorf("%s is over the limit of %d bytes", name, MaxFile)
	}
	return b, err
}

// UTF8 follows a byte-order mark, and drops it. It is for what no parser does that for, as YAML's does.
func UTF8(b []byte) ([]byte, error) {
	b, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), b)
	return b, err
}
