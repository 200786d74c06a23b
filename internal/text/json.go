package text

import (
	"bytes"
	"fmt"
	"io"
	"unicode"
	"unicode/utf16"
)

// actsOnTerminal is for what JSON lets stand in a string: DEL, the C1 controls, and
// invisible characters such as those that change the direction of writing.
func actsOnTerminal(r rune) bool { return r > '~' && !unicode.IsPrint(r) }

// EscapeJSON returns JSON of the same meaning, in which every character is printable.
func EscapeJSON(encoded []byte) []byte {
	if !bytes.ContainsFunc(encoded, actsOnTerminal) {
		return encoded
	}
	var escaped []byte
	for _, r := range string(encoded) {
		if !actsOnTerminal(r) {
			escaped = append(escaped, string(r)...)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			escaped = fmt.Appendf(escaped, `\u%04x`, unit)
		}
	}
	return escaped
}

// JSONWriter passes what is written through EscapeJSON. Each write must have whole
// values, as those of a json.Encoder and of a logger do.
type JSONWriter struct{ To io.Writer }

func (w JSONWriter) Write(encoded []byte) (int, error) {
	if _, err := w.To.Write(EscapeJSON(encoded)); err != nil {
		return 0, err
	}
	return len(encoded), nil
}
