package text

import (
	"encoding/json"
	"strings"
	"testing"
	"unicode"
)

func FuzzEscapeJSON(f *testing.F) {
	for _, seed := range []string{"plain", "größe 名", "a\u202eb\u2066", "\x1b[2J\x7f\u009b", "\U000e0041", "\\\u200f", "\xff"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, s string) {
		encoded, _ := json.Marshal(s)
		escaped := EscapeJSON(encoded)
		if strings.ContainsFunc(string(escaped), func(r rune) bool { return !unicode.IsPrint(r) }) {
			t.Fatalf("%q is not all printable", escaped)
		}
		var before, after string
		if json.Unmarshal(encoded, &before) != nil || json.Unmarshal(escaped, &after) != nil || before != after {
			t.Fatalf("%q has become %q", encoded, escaped)
		}
	})
}
