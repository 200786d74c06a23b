package stored_test

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/stored"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestOnlyALaterFileIsLeft(t *testing.T) {
	for content, isLater := range map[string]bool{
		`{"version": 3}`: true,
		`{"a": {"version": 1}, "version": 3, "cut sho`: true,
		`{"version": 2}`:        false,
		`{"a": {"version": 3}}`: false,
		`["version", 3]`:        false,
		"\x00":                  false,
	} {
		path := filepath.Join(t.TempDir(), "file")
		OK(t, os.WriteFile(path, []byte(content), 0o600))
		Equal(t, "Write refuses "+content, errors.Is(stored.Write(path, 2, []byte("{}")), stored.ErrNewer), isLater)
		Equal(t, "Remove refuses "+content, errors.Is(stored.Remove(path, 2), stored.ErrNewer), isLater)
		left, _ := os.ReadFile(path)
		Equal(t, "the file is left", string(left) == content, isLater)
	}
}

func FuzzCheck(f *testing.F) {
	f.Add("key", "value", []byte(`, "more`))
	f.Fuzz(func(t *testing.T, key, value string, rest []byte) {
		before := Must(json.Marshal(map[string]string{"x" + key: value}))(t)
		content := string(before[:len(before)-1]) + `, "version": 3 ` + string(rest)
		path := filepath.Join(t.TempDir(), "file")
		OK(t, os.WriteFile(path, []byte(content), 0o600))
		Is(t, stored.Check(path, 2), stored.ErrNewer)
		OK(t, os.WriteFile(path, rest, 0o600))
		_ = stored.Check(path, 2) // it must only not panic
	})
}
