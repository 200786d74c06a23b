package yamlfile

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"
)

func FuzzRead(f *testing.F) {
	for _, seed := range []string{"a: [0443]", "pkey: 0x10\n---\n", "a: &x {pkey: 0x1}\nb: *x", "---\n---\n...\n", ""} {
		f.Add([]byte(seed))
	}
	path := filepath.Join(f.TempDir(), "file")
	f.Fuzz(func(t *testing.T, content []byte) {
		if err := os.WriteFile(path, content, 0o600); err != nil {
			t.Fatal(err)
		}
		if read, err := Read(path, "pkey"); err == nil && !json.Valid(read) {
			t.Errorf("%q gives %q", content, read)
		}
	})
}
